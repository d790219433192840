"""`/v1/audio/speech`, and its batch form."""

import asyncio
from typing import Annotated, Any, Literal

from fastapi import Request, Response
from pydantic import BaseModel, Field

from omnitriton.gateway import audio_formats, serialization
from omnitriton.gateway.audio_formats import LAWS, MEDIA_TYPES, TELEPHONE_RATE, Format
from omnitriton.gateway.errors import ApiError, bad
from omnitriton.gateway.serialization import (
    SSE,
    Body,
    Pieces,
    Voice,
    as_json,
    b64,
    event,
    merged,
    new_id,
    note_ignored,
    usage,
)
from omnitriton.gateway.streaming import Streamed
from omnitriton.gateway.triton_client import Chunks, ReplyBudget, whole
from omnitriton.protocol.parameters import Normalize, SampleRate
from omnitriton.protocol.topology import SAMPLE_RATE

router = serialization.router()

NAMES = {"text_input": "input", "talker.max_tokens": "max_new_tokens"}
LONGEST_EMBEDDING = 16_384


class Speaking(Body):
    """Who speaks, how, and in what format."""

    voice: Voice | None = None
    speaker: str | None = None
    instructions: str | None = None
    language: str | None = None
    task_type: Literal["CustomVoice", "VoiceDesign", "Base"] | None = None
    ref_audio: str | None = None
    ref_text: str | None = None
    x_vector_only_mode: bool = False
    speaker_embedding: list[float] | None = None
    speed: Annotated[float, Field(ge=0.25, le=4)] | None = None
    normalize: Normalize | None = None
    seed: int | None = None
    max_new_tokens: int | None = None
    sampling_parameters: dict[str, Any] = {}
    response_format: Format = "mp3"
    sample_rate: SampleRate | None = None

    most_entries = {"speaker_embedding": LONGEST_EMBEDDING}
    passed_over = Body.passed_over | {"initial_codec_chunk_frames"}
    neutral = {"language": ("auto", "Auto"), "speaker_embedding": ([],)}

    @property
    def rate(self) -> int:
        return self.sample_rate or audio_formats.usual_rate(self.response_format)

    async def options(self, state: Any, buffered: bool = False) -> dict[str, Any]:
        """The SDK's keywords."""
        if self.response_format in LAWS and self.rate != TELEPHONE_RATE:
            raise bad("sample_rate", f"{self.response_format} is always {TELEPHONE_RATE} Hz")
        await state.triton.serving("speech", self.model)
        status = await state.triton.status()
        if self.task_type and self.task_type != (loaded := _task_type(status)):
            raise bad("task_type", f"the loaded checkpoint is of the type {loaded}")
        sampling = self.pick("speed", "seed", "normalize") | {"talker": {"max_tokens": self.max_new_tokens}}
        usual: dict[str, Any] = {"buffered": True} if buffered else {}
        if min(self.rate, status.get("native_sample_rate", SAMPLE_RATE)) > SAMPLE_RATE:  # else we resample, not a stage
            usual["sample_rate"] = self.rate
        instructed = "instructions" in status["speech_inputs"]
        if self.instructions and not instructed:  # voice pipelines send some with every sentence
            note_ignored("instructions")
        return self.pick("language", "speaker_embedding") | {
            "instructions": self.instructions if instructed else None,
            "voice": self.voice or self.speaker,
            "ref_audio": self.ref_audio and await state.fetcher().file(self.ref_audio, "ref_audio"),
            "ref_text": None if self.x_vector_only_mode else self.ref_text,
            "sampling_parameters": usual | merged(self.sampling_parameters, sampling),
        }


class Speech(Speaking):
    input: str
    stream_format: Literal["sse", "audio"] | None = None
    stream: bool | None = None
    break_on_cut: bool = False  # a plain stream has no place for a finish reason

    async def start(self, state: Any, buffered: bool) -> Chunks:
        options = await self.options(state, buffered)
        return state.triton.stream("speech", lambda client: client.speak(self.input, **options), NAMES)


class Batch(BaseModel, extra="allow"):
    """Its other fields are the items' defaults."""

    items: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=32)]


def _task_type(status: dict[str, Any]) -> str:
    if "ref_audio" in status["speech_inputs"]:
        return "Base"
    return "VoiceDesign" if status["voices"] == ["default"] else "CustomVoice"


@router.post("/audio/speech")
async def speech(body: Speech, request: Request) -> Response:
    chunks = await body.start(request.app.state, buffered=body.stream is False and body.stream_format != "sse")
    kind = body.response_format
    if body.stream_format == "sse" or (body.stream and not body.stream_format):
        return Streamed(_events(chunks, body), SSE)
    if body.stream is False:
        reply = await whole(chunks, ReplyBudget(request.app.state.max_body_bytes))
        data = await audio_formats.file(reply, kind, body.rate)
        return Response(data, headers={"x-finish-reason": str(reply.finish_reason)}, media_type=MEDIA_TYPES[kind])
    return Streamed(_plain(chunks, body), MEDIA_TYPES[kind])


async def _plain(chunks: Chunks, body: Speech) -> Pieces:
    async for chunk, data in audio_formats.encoded(chunks, body.response_format, body.rate):
        if data:
            yield data
        if body.break_on_cut and chunk.finish_reason == "length":
            raise ApiError(500, "the speech was cut short, and the request has break_on_cut")


async def _events(chunks: Chunks, body: Speech) -> Pieces:
    async for chunk, data in audio_formats.encoded(chunks, body.response_format, body.rate):
        if data:
            yield event({"type": "speech.audio.delta", "audio": b64(data)})
        if chunk.finish_reason:
            yield event({"type": "speech.audio.done", "usage": usage(chunk), "finish_reason": chunk.finish_reason})


@router.post("/audio/speech/batch")
async def batch(body: Batch, request: Request) -> Response:
    defaults = merged({"response_format": "wav"}, body.model_extra or {})
    await serialization.parse(Speaking, defaults).options(request.app.state)
    budget = ReplyBudget(request.app.state.max_body_bytes)
    ends = await asyncio.gather(*(_item(merged(defaults, item), request.app.state, budget) for item in body.items))
    results = [{"index": at, **end} for at, end in enumerate(ends)]
    failed = sum("error" in end for end in ends)
    counts = {"total": len(results), "succeeded": len(results) - failed, "failed": failed}
    return as_json({"id": new_id("speech-batch-"), "results": results, **counts})


async def _item(fields: dict[str, Any], state: Any, budget: ReplyBudget) -> dict[str, Any]:
    try:
        item = serialization.parse(Speech, fields)
        reply = await whole(await item.start(state, buffered=True), budget)
    except ApiError as error:
        return {"status": "error", "error": error.detail}
    data = await audio_formats.file(reply, item.response_format, item.rate)
    made = {"audio_data": b64(data), "media_type": MEDIA_TYPES[item.response_format]}
    return {"status": "success", **made, "finish_reason": reply.finish_reason, "usage": usage(reply)}
