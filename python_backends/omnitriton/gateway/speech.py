"""`/v1/audio/speech`, and its batch form."""

import asyncio
from typing import Annotated, Any, Literal

from fastapi import Request, Response
from pydantic import BaseModel, Field

from omnitriton.gateway import encoding, framing
from omnitriton.gateway.encoding import MEDIA_TYPES, Format, Rate
from omnitriton.gateway.errors import ApiError, bad
from omnitriton.gateway.framing import SSE, Body, Pieces, Voice, as_json, b64, event, merged, new_id, usage
from omnitriton.gateway.streaming import Streamed
from omnitriton.gateway.tritons import Chunks, whole

router = framing.router()

NAMES = {"text_input": "input", "talker.max_tokens": "max_new_tokens"}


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
    seed: int | None = None
    max_new_tokens: int | None = None
    sampling_parameters: dict[str, Any] = {}
    response_format: Format = "mp3"
    sample_rate: Rate = 24_000

    passed_over = Body.passed_over | {"initial_codec_chunk_frames"}
    neutral = {"language": ("auto", "Auto"), "speaker_embedding": ([],)}

    async def options(self, state: Any) -> dict[str, Any]:
        """The SDK's keywords."""
        await state.tritons.serving("speech", self.model)
        if self.task_type and self.task_type != (loaded := _task_type(await state.tritons.status())):
            raise bad("task_type", f"the loaded checkpoint is of the type {loaded}")
        sampling = self.pick("speed", "seed") | {"talker": {"max_tokens": self.max_new_tokens}}
        return self.pick("instructions", "language", "speaker_embedding") | {
            "voice": self.voice or self.speaker,
            "ref_audio": self.ref_audio and await state.fetcher().file(self.ref_audio, "ref_audio"),
            "ref_text": None if self.x_vector_only_mode else self.ref_text,
            "sampling_parameters": merged(self.sampling_parameters, sampling),
        }


class Speech(Speaking):
    input: str
    stream_format: Literal["sse", "audio"] | None = None
    stream: bool | None = None

    async def start(self, state: Any) -> Chunks:
        options = await self.options(state)
        return state.tritons.stream("speech", lambda client: client.speak(self.input, **options), NAMES)


class Batch(BaseModel, extra="allow"):
    """Its other fields are the items' defaults."""

    items: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=32)]


def _task_type(status: dict[str, Any]) -> str:
    if "ref_audio" in status["speech_inputs"]:
        return "Base"
    return "VoiceDesign" if status["voices"] == ["default"] else "CustomVoice"


@router.post("/audio/speech")
async def speech(body: Speech, request: Request) -> Response:
    chunks, kind = await body.start(request.app.state), body.response_format
    if body.stream_format == "sse" or (body.stream and not body.stream_format):
        return Streamed(_events(chunks, body), SSE)
    if body.stream is False:
        reply = await whole(chunks)
        data = await encoding.file(reply.audio, kind, body.sample_rate)
        return Response(data, headers={"x-finish-reason": str(reply.finish_reason)}, media_type=MEDIA_TYPES[kind])
    return Streamed(
        (data async for _, data in encoding.encoded(chunks, kind, body.sample_rate) if data), MEDIA_TYPES[kind]
    )


async def _events(chunks: Chunks, body: Speech) -> Pieces:
    async for chunk, data in encoding.encoded(chunks, body.response_format, body.sample_rate):
        if data:
            yield event({"type": "speech.audio.delta", "audio": b64(data)})
        if chunk.finish_reason:
            yield event({"type": "speech.audio.done", "usage": usage(chunk), "finish_reason": chunk.finish_reason})


@router.post("/audio/speech/batch")
async def batch(body: Batch, request: Request) -> Response:
    defaults = merged({"response_format": "wav"}, body.model_extra or {})
    await framing.parse(Speaking, defaults).options(request.app.state)
    ends = await asyncio.gather(*(_item(merged(defaults, item), request.app.state) for item in body.items))
    results, failed = [{"index": at, **end} for at, end in enumerate(ends)], sum("error" in end for end in ends)
    counts = {"total": len(results), "succeeded": len(results) - failed, "failed": failed}
    return as_json({"id": new_id("speech-batch-"), "results": results, **counts})


async def _item(fields: dict[str, Any], state: Any) -> dict[str, Any]:
    try:
        item = framing.parse(Speech, fields)
        reply = await whole(await item.start(state))
    except ApiError as error:
        return {"status": "error", "error": error.detail}
    data = await encoding.file(reply.audio, item.response_format, item.sample_rate)
    made = {"audio_data": b64(data), "media_type": MEDIA_TYPES[item.response_format]}
    return {"status": "success", **made, "finish_reason": reply.finish_reason, "usage": usage(reply)}
