"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

import asyncio
import math
from typing import Any, Literal

import msgspec
from fastapi import Request, Response
from fastapi.responses import PlainTextResponse

from omnitriton.gateway import forms, serialization, transcripts
from omnitriton.gateway.errors import bad
from omnitriton.gateway.serialization import SSE, Body, Pieces, as_json, event
from omnitriton.gateway.streaming import Streamed
from omnitriton.gateway.triton_client import Chunks, ReplyBudget, whole
from omnitriton.media.audio import read_audio
from omnitriton.protocol.fields import file_bytes
from omnitriton.protocol.messages import Attachment
from omnitriton.protocol.transcripts import Segment
from omnitriton.sdk import Chunk
from omnitriton.text import subtitles

MEDIA_TYPES = {"srt": "text/plain", "vtt": "text/vtt"}
FRAMES_A_SECOND = 100  # the unit of a segment's `seek`

router = serialization.router()


class Transcription(Body, transcripts.Hints):
    file: bytes
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment", "word"]] = []
    hotwords: str | None = None  # speaches' name for keywords
    vad_filter: bool | None = None
    condition_on_previous_text: bool | None = None
    temperature: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    max_tokens: int | None = None
    stream: bool = False

    passed_over = Body.passed_over | {"without_timestamps"}
    neutral = transcripts.Hints.neutral | {"chunking_strategy": ("auto",)}

    @property
    def timestamps(self) -> str | None:
        """Subtitles are divided by their words' times."""
        if self.response_format in subtitles.WRITERS or "word" in self.timestamp_granularities:
            return "word"
        return "segment" if self.timestamp_granularities or self.response_format == "verbose_json" else None

    @property
    def needs_timestamps(self) -> bool:
        """Plain `verbose_json` does without, on a model that has none."""
        return self.response_format in subtitles.WRITERS or bool(self.timestamp_granularities)

    def check(self) -> None:
        if self.stream and self.response_format in subtitles.WRITERS:
            raise bad("response_format", f"{self.response_format} cannot be streamed: verbose_json streams segments")
        if self.timestamp_granularities and self.response_format in ("json", "text") and not self.stream:
            raise bad("timestamp_granularities", f"{self.response_format} has no place for times: use verbose_json")


@router.post("/audio/transcriptions", openapi_extra=forms.described(Transcription))
async def transcribe(request: Request) -> Response:
    return await _respond(request, "transcribe")


@router.post("/audio/translations", openapi_extra=forms.described(Transcription))
async def translate(request: Request) -> Response:
    return await _respond(request, "translate")


async def _respond(request: Request, task: str) -> Response:
    body = await forms.read(request, Transcription)
    body.check()
    chunks = await _start(request, body, task)
    if body.stream:
        return Streamed(_events(chunks), SSE)
    reply = await whole(chunks, ReplyBudget(request.app.state.max_body_bytes))
    if body.response_format == "text":
        return PlainTextResponse(reply.text + "\n")
    if body.response_format == "json":
        return as_json({"text": reply.text, **transcripts.details(reply)})
    if body.response_format == "verbose_json":
        return as_json(await asyncio.to_thread(_verbose, reply, body, task))
    text = await asyncio.to_thread(subtitles.WRITERS[body.response_format], reply.segments)
    return Response(text, media_type=MEDIA_TYPES[body.response_format])


async def _start(request: Request, body: Transcription, task: str) -> Chunks:
    triton = request.app.state.triton
    await triton.serving("transcribe", body.model)
    status = await triton.status()
    hints = body.model_copy(update={"keywords": [*body.keywords, body.hotwords]}) if body.hotwords else body
    options = hints.options() | body.pick("vad_filter", "temperature", "seed", "min_tokens", "max_tokens")
    options |= body.pick("condition_on_previous_text")
    if task != "transcribe":
        options["task"] = task
    if body.needs_timestamps or (body.timestamps and status.get("transcriber")):
        options["timestamps"] = body.timestamps
    names = body.names() | {"audio": "file", "task": "model"}
    names["timestamps"] = "response_format" if body.response_format in subtitles.WRITERS else "timestamp_granularities"
    if body.hotwords and not body.prompt:
        names["prompt"] = "hotwords"
    return transcripts.transcribe(triton, body.file, options, names, None if body.needs_timestamps else "timestamps")


def _verbose(reply: Chunk, body: Transcription, task: str) -> dict[str, Any]:
    named = body.language if body.language and "," not in body.language and not body.languages else None
    language = "english" if task == "translate" else named or reply.language or ""
    result: dict[str, Any] = {"task": task, "text": reply.text, "language": language}
    if reply.duration is None:  # the model gives no times of any kind
        return result | {"duration": _seconds(body.file)}
    result["duration"] = reply.duration
    result["segments"] = [_segment(segment, at) for at, segment in enumerate(reply.segments)]
    if body.timestamps == "word":
        result["words"] = [word for segment in reply.segments for word in _words(segment)]
    return result


def _segment(segment: Segment, number: int) -> dict[str, Any]:
    fields = msgspec.structs.asdict(segment)
    del fields["words"]
    return {"id": number, "seek": round(segment.start * FRAMES_A_SECOND), **fields}


def _words(segment: Segment) -> list[dict[str, Any]]:
    return [msgspec.structs.asdict(word) | {"word": word.word.strip()} for word in segment.words]


def _seconds(file: bytes) -> float:
    """Of a file that Triton has taken, so its limit on length has been applied."""
    return len(read_audio(Attachment("audio", file_bytes(file), "file", math.inf), 1000)) / 1000


async def _events(chunks: Chunks) -> Pieces:
    received = []
    count = 0
    async for chunk in chunks:
        received.append(chunk)
        if chunk.text:
            yield event({"type": "transcript.text.delta", "delta": chunk.text})
        for segment in chunk.segments:
            # OpenAI's event must have a speaker, and we tell none apart.
            fields = _segment(segment, count) | {"id": f"seg_{count}", "speaker": ""}
            words = {"words": _words(segment)} if segment.words else {}
            yield event({"type": "transcript.text.segment", **fields, **words})
            count += 1
    reply = Chunk.join(received)
    yield event({"type": "transcript.text.done", "text": reply.text, **transcripts.details(reply)})
