"""A benchmark's requests to Triton itself, through the SDK."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from omnitriton.bench.request import Arrival, Caller, Request
from omnitriton.sdk import SAMPLE_RATE, AsyncClient, AsyncStream


@asynccontextmanager
async def connect(url: str, prefix: str, timeout: float | None) -> AsyncIterator[Caller]:
    async with AsyncClient(url, prefix=prefix, timeout=timeout) as client:
        await client.status()
        yield partial(_call, client)


async def _call(client: AsyncClient, request: Request) -> AsyncIterator[Arrival]:
    async for chunk in _start(client, request):
        tokens = (chunk.num_input_tokens, chunk.num_output_tokens) if chunk.finish_reason else None
        yield Arrival(chunk.text, len(chunk.audio) / SAMPLE_RATE, tokens)


def _start(client: AsyncClient, request: Request) -> AsyncStream:
    parameters = request.parameters
    if request.task == "transcribe":
        return client.transcribe(request.audio or b"", **parameters)
    if request.task == "speech":
        return client.speak(request.text or "", ref_audio=request.ref_audio, ref_text=request.ref_text, **parameters)
    if request.history is not None:
        return client.chat(messages=request.messages, **parameters)
    if request.detail:
        parameters = parameters | {"detail": request.detail}
    return client.chat(request.text, audio=request.audio, image=request.image, **parameters)
