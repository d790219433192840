"""`/v1/audio/transcriptions`."""

import asyncio
import math
from typing import Any, Literal

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse

from omnitriton import media
from omnitriton.backends.fields import file_bytes
from omnitriton.client import Chunk
from omnitriton.gateway import forms, framing
from omnitriton.gateway.errors import bad
from omnitriton.gateway.framing import SSE, Body, Pieces, as_json, event, usage
from omnitriton.gateway.streaming import Streamed
from omnitriton.gateway.tritons import Chunks, whole
from omnitriton.messages import Attachment

router = framing.router()


class Transcription(Body):
    file: bytes
    language: str | None = None
    response_format: Literal["json", "text", "verbose_json"] = "json"
    temperature: float | None = None
    seed: int | None = None
    stream: bool = False

    neutral = {"language": ("auto",), "chunking_strategy": ("auto",)}


@router.post("/audio/transcriptions", openapi_extra=forms.described(Transcription))
async def transcribe(request: Request) -> Response:
    body, tritons = await forms.read(request, Transcription), request.app.state.tritons
    await tritons.serving("transcribe", body.model)
    if body.stream and body.response_format == "verbose_json":
        raise bad("response_format", "verbose_json cannot be streamed")
    options = body.pick("language", "temperature", "seed")
    chunks = tritons.stream("transcribe", lambda client: client.transcribe(body.file, **options), {"audio": "file"})
    if body.stream:
        return Streamed(_events(chunks), SSE)
    reply = await whole(chunks)
    if body.response_format == "text":
        return PlainTextResponse(reply.text + "\n")
    if body.response_format == "json":
        return as_json(_result(reply))
    duration = await asyncio.to_thread(_seconds, body.file)
    return as_json({"text": reply.text, "language": body.language or "", "duration": duration})


def _seconds(file: bytes) -> float:
    """Of a file that Triton has taken, so its limit on length has been applied."""
    return len(media.read_audio(Attachment("audio", file_bytes(file), "file", math.inf), 1000)) / 1000


async def _events(chunks: Chunks) -> Pieces:
    heard = []
    async for chunk in chunks:
        heard.append(chunk)
        if chunk.text:
            yield event({"type": "transcript.text.delta", "delta": chunk.text})
    yield event({"type": "transcript.text.done", **_result(Chunk.join(heard))})


def _result(reply: Chunk) -> dict[str, Any]:
    return {"text": reply.text, "usage": {"type": "tokens", **usage(reply)}}
