"""A benchmark's requests through the gateway, as OpenAI's clients send them."""

import asyncio
import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import aiohttp
import msgspec

from omnitriton.bench.request import Arrival, Caller, Request, data_url
from omnitriton.sdk import SAMPLE_RATE, OmnitritonError


@asynccontextmanager
async def connect(url: str, api_key: str | None, timeout: float | None) -> AsyncIterator[Caller]:
    async with aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
        read_bufsize=1 << 22,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(timeout),
    ) as session:
        yield partial(_call, session, url.rstrip("/").removesuffix("/v1") + "/v1")


async def _call(session: aiohttp.ClientSession, base: str, request: Request) -> AsyncIterator[Arrival]:
    route, write, read = ROUTES[request.task]
    try:
        async with session.post(f"{base}/{route}", data=write(request)) as response:
            if not response.ok:
                raise OmnitritonError(f"HTTP {response.status}: {await response.text()}")
            async for arrival in read(response):
                yield arrival
    except aiohttp.ClientError as error:
        raise OmnitritonError(f"{base}: {error}") from None
    except asyncio.TimeoutError:
        raise OmnitritonError(f"{base}: the reply took too long") from None


def _json(body: dict[str, Any]) -> aiohttp.Payload:
    return aiohttp.BytesIOPayload(io.BytesIO(msgspec.json.encode(body)), content_type="application/json")


def _write_chat(request: Request) -> aiohttp.Payload:
    parameters = dict(request.parameters)
    modalities = parameters.pop("modalities")
    body = {"messages": request.messages, "modalities": modalities, "audio": {"format": "pcm16"}}
    return _json(body | {"stream": True, "stream_options": {"include_usage": True}, "sampling_parameters": parameters})


async def _read_chat(response: aiohttp.ClientResponse) -> AsyncIterator[Arrival]:
    async for line in response.content:
        if line.startswith(b"data: {"):
            yield _chat_event(msgspec.json.decode(line.removeprefix(b"data:")))


def _chat_event(event: dict[str, Any]) -> Arrival:
    if "error" in event:
        raise OmnitritonError(event["error"]["message"])
    delta = event["choices"][0]["delta"] if event["choices"] else {}
    audio = delta.get("audio") or {}
    samples = len((audio.get("data") or "").rstrip("=")) * 3 // 8  # base64, of two bytes each
    usage = event.get("usage")
    tokens = (usage["prompt_tokens"], usage["completion_tokens"]) if usage else None
    return Arrival(delta.get("content") or audio.get("transcript") or "", samples / SAMPLE_RATE, tokens)


def _write_speech(request: Request) -> aiohttp.Payload:
    body = {"input": request.text, "response_format": "pcm", "sampling_parameters": request.parameters}
    if request.ref_audio:
        body |= {"ref_audio": data_url("audio/wav", request.ref_audio), "ref_text": request.ref_text}
    return _json(body)


async def _read_speech(response: aiohttp.ClientResponse) -> AsyncIterator[Arrival]:
    async for data in response.content.iter_any():
        yield Arrival(audio=len(data) / 2 / SAMPLE_RATE)


def _write_transcription(request: Request) -> aiohttp.Payload:
    form = aiohttp.FormData({key: str(value) for key, value in request.parameters.items()})
    form.add_field("file", io.BytesIO(request.audio or b""), filename="audio.wav", content_type="audio/wav")
    return form()


async def _read_transcription(response: aiohttp.ClientResponse) -> AsyncIterator[Arrival]:
    result = msgspec.json.decode(await response.read())
    yield Arrival(result["text"], tokens=(result["usage"]["input_tokens"], result["usage"]["output_tokens"]))


ROUTES = {  # for each task: its route, what writes its body, and what reads its response
    "chat": ("chat/completions", _write_chat, _read_chat),
    "text": ("chat/completions", _write_chat, _read_chat),
    "speech": ("audio/speech", _write_speech, _read_speech),
    "transcribe": ("audio/transcriptions", _write_transcription, _read_transcription),
}
