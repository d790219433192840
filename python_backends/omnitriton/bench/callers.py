"""The two ways to a server, gRPC and the gateway, as one stream of arrivals each."""

import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

from omnitriton.bench.workload import Task
from omnitriton.client import SAMPLE_RATE, AsyncClient, OmnitritonError


class Target(NamedTuple):
    url: str  # Triton's gRPC address, or the gateway's http:// or https:// one
    prefix: str = ""
    api_key: str | None = None

    @property
    def is_gateway(self) -> bool:
        return self.url.startswith(("http://", "https://"))


class Arrival(NamedTuple):
    text: bool = False
    audio: float = 0.0  # seconds
    tokens: tuple[int, int] | None = None  # in and out


Caller = Callable[[Task, str, dict[str, Any]], AsyncIterator[Arrival]]  # from a prompt and its sampling parameters


@asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Caller]:
    if not target.is_gateway:
        async with AsyncClient(target.url, prefix=target.prefix) as client:
            await client.status()
            yield partial(_over_grpc, client)
        return
    import aiohttp

    headers = {"Authorization": f"Bearer {target.api_key}"} if target.api_key else {}
    unlimited: dict[str, Any] = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    async with aiohttp.ClientSession(headers=headers, read_bufsize=1 << 22, **unlimited) as session:
        yield partial(_over_http, session, target.url.rstrip("/").removesuffix("/v1") + "/v1")


async def _over_grpc(
    client: AsyncClient, task: Task, prompt: str, parameters: dict[str, Any]
) -> AsyncIterator[Arrival]:
    async for chunk in client.speak(prompt, **parameters) if task == "speech" else client.chat(prompt, **parameters):
        tokens = (chunk.num_input_tokens, chunk.num_output_tokens) if chunk.finish_reason else None
        yield Arrival(bool(chunk.text), len(chunk.audio) / SAMPLE_RATE, tokens)


async def _over_http(
    session: Any, base: str, task: Task, prompt: str, parameters: dict[str, Any]
) -> AsyncIterator[Arrival]:
    import aiohttp

    body: dict[str, Any]
    route, body = "audio/speech", {"input": prompt, "response_format": "pcm", "sampling_parameters": parameters}
    if task != "speech":
        route, messages = "chat/completions", [{"role": "user", "content": prompt}]
        body = {"messages": messages, "modalities": parameters.pop("modalities"), "audio": {"format": "pcm16"}}
        body |= {"stream": True, "stream_options": {"include_usage": True}, "sampling_parameters": parameters}
    try:
        async with session.post(f"{base}/{route}", json=body) as response:
            if not response.ok:
                raise OmnitritonError(f"HTTP {response.status}: {await response.text()}")
            if task == "speech":
                async for data in response.content.iter_any():
                    yield Arrival(audio=len(data) / 2 / SAMPLE_RATE)
                return
            async for line in response.content:
                if line.startswith(b"data: {"):
                    yield _chat_event(json.loads(line.removeprefix(b"data:")))
    except aiohttp.ClientError as error:
        raise OmnitritonError(f"{base}: {error}") from None


def _chat_event(event: dict[str, Any]) -> Arrival:
    delta, usage = event["choices"][0]["delta"] if event["choices"] else {}, event.get("usage")
    audio = delta.get("audio") or {}
    samples = len((audio.get("data") or "").rstrip("=")) * 3 // 8  # base64, of two bytes each
    tokens = (usage["prompt_tokens"], usage["completion_tokens"]) if usage else None
    return Arrival(bool(delta.get("content") or audio.get("transcript")), samples / SAMPLE_RATE, tokens)
