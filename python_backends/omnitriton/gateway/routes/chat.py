"""`/v1/chat/completions`. There is one choice, which holds the text, and the speech or the pictures."""

import time
from typing import Annotated, Any, Literal

from fastapi import Request, Response
from pydantic import BaseModel, Field

from omnitriton.gateway import audio_formats, serialization, tools
from omnitriton.gateway.errors import bad
from omnitriton.gateway.media_fetcher import Fetcher
from omnitriton.gateway.serialization import (
    SSE,
    Body,
    Fields,
    Pieces,
    Voice,
    as_json,
    b64,
    event,
    merged,
    new_id,
    progress_comment,
)
from omnitriton.gateway.streaming import Streamed
from omnitriton.gateway.triton_client import Chunks, ReplyBudget, whole
from omnitriton.protocol.counts import MOST_MESSAGES
from omnitriton.sdk import Chunk
from omnitriton.sdk.sampling_params import from_stages

router = serialization.router()

URL_PARTS = ("audio_url", "image_url", "video_url")
SAMPLING = (
    *("temperature", "top_p", "top_k", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("max_tokens", "min_tokens", "ignore_eos", "stop", "response_format", "logprobs", "top_logprobs"),
)
IMAGE_SAMPLING = ("width", "height", "num_inference_steps", "guidance_scale", "true_cfg_scale", "negative_prompt")
REMEMBERED = 4096  # spoken replies that a later turn may name by id
REMEMBERED_SECONDS = 3600


class Audio(Fields):
    voice: Voice | None = None
    format: Literal[audio_formats.Format, "pcm16"] | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class MediaOptions(Fields):
    use_audio_in_video: bool | None = None


class Chat(Body):
    """One request's body: OpenAI's fields, vLLM-Omni's and ours. Its route reads it on the gateway's event loop."""

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    modalities: list[Literal["text", "audio", "image"]] | None = None
    audio: Audio | None = None
    voice: Voice | None = None
    speaker: str | None = None
    speed: float | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    response_format: dict[str, Any] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    stop: str | list[str] | None = None
    seed: int | None = None
    use_audio_in_video: bool | None = None
    width: int | None = None
    height: int | None = None
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    true_cfg_scale: float | None = None
    negative_prompt: str | None = None
    mm_processor_kwargs: MediaOptions = MediaOptions()
    sampling_params_list: Annotated[list[dict[str, Any]], Field(max_length=3)] = []
    sampling_parameters: dict[str, Any] = {}

    most_entries = {"messages": MOST_MESSAGES}
    passed_over = Body.passed_over | {
        "metadata",
        "store",
        "service_tier",
        "prediction",
        "reasoning_effort",
        "verbosity",
    }
    passed_over |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
    neutral = {
        **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "logprobs", "top_logprobs"), (0,)),
        "n": (1,),
        "logit_bias": ({},),
        "response_format": ({"type": "text"},),
    }

    @property
    def chosen_voice(self) -> str | None:
        return (self.audio and self.audio.voice) or self.voice or self.speaker

    @property
    def speaks(self) -> bool:
        return "audio" in self.modalities if self.modalities else bool(self.audio or self.chosen_voice)

    @property
    def wants_image(self) -> bool:
        return "image" in (self.modalities or ())

    @property
    def format(self) -> str:
        return ((self.audio and self.audio.format) or ("pcm" if self.stream else "wav")).removesuffix("16")

    def sampling(self) -> dict[str, Any]:
        own = self.mm_processor_kwargs.pick("use_audio_in_video")
        own |= self.pick(*SAMPLING, "seed", "speed", "use_audio_in_video")
        own |= {"modalities": ["text", *["audio"] * self.speaks, *["image"] * self.wants_image]}
        if image := self.pick(*IMAGE_SAMPLING):
            if not self.wants_image:
                raise bad(next(iter(image)), "is for a picture: add image to modalities")
            own["image_parameters"] = image
        if self.max_completion_tokens is not None:
            own["max_tokens"] = self.max_completion_tokens
        return merged(merged(from_stages(self.sampling_params_list, "chat"), self.sampling_parameters), own)


@router.post("/chat/completions")
async def chat(body: Chat, request: Request) -> Response:
    state = request.app.state
    model = await state.triton.serving("chat", body.model)
    if body.wants_image:
        model = await state.triton.serving("image", body.model)
    fetcher = state.fetcher()
    for at, message in enumerate(body.messages):
        _recall(message, f"messages[{at}]", state.transcripts)
        await _fetch(message.get("content"), f"messages[{at}].content", fetcher)
    options = {"messages": body.messages, "voice": body.chosen_voice, "sampling_parameters": body.sampling()}
    options |= tools.options(body.tools, body.tool_choice, body.parallel_tool_calls)
    names = {"max_tokens": "max_completion_tokens"} if body.max_completion_tokens is not None else {}
    names |= {"voice": "audio.voice"} if body.audio and body.audio.voice else {}
    chunks = state.triton.stream("chat", lambda client: client.chat(**options), names)
    completion = _Completion(body, model, state.transcripts)
    if body.stream:
        return Streamed(completion.events(chunks), SSE)
    return as_json(await completion.whole(await whole(chunks, ReplyBudget(state.max_body_bytes))))


def _recall(message: dict[str, Any], field: str, transcripts: dict[str, str]) -> None:
    """OpenAI's clients may give an earlier spoken reply by its id alone."""
    if isinstance(audio := message.get("audio"), dict) and not message.get("content"):
        message["content"] = audio.get("transcript", transcripts.get(str(audio.get("id"))))
        if message["content"] is None:
            raise bad(f"{field}.audio.id", "that reply is not remembered: send its transcript as the content")


async def _fetch(parts: Any, field: str, fetcher: Fetcher) -> None:
    """Puts each URL's file in its place. What is malformed is left for Triton to refuse."""
    for at, part in enumerate(parts if isinstance(parts, list) else ()):
        if isinstance(part, dict) and (kind := part.get("type")) in URL_PARTS:
            given = part.get(kind)
            url = given.get("url") if isinstance(given, dict) else given
            if isinstance(url, str):
                fetched = await fetcher.data_url(url, f"{field}[{at}].{kind}")
                part[kind] = given | {"url": fetched} if isinstance(given, dict) else fetched


class _Completion:
    """Owns one reply's ids, and writes its chunks as a JSON body or as events. The gateway's event loop runs it."""

    def __init__(self, asked: Chat, model: str, transcripts: dict[str, str]) -> None:
        self._asked = asked
        self._transcripts = transcripts
        self._audio_id = new_id("audio_")
        self._head: dict[str, Any] = {"id": new_id("chatcmpl-"), "created": int(time.time()), "model": model}

    async def whole(self, reply: Chunk) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": reply.text or (None if reply.tool_calls else "")}
        if reply.tool_calls:
            message["tool_calls"] = reply.tool_calls
        if reply.images:
            message["images"] = _image_parts(reply)
        if self._asked.speaks:
            data = b64(await audio_formats.file(reply, self._asked.format))
            message["audio"] = {"id": self._audio_id, "data": data, "transcript": reply.text, **self._keep(reply.text)}
        choice = {
            "index": 0,
            "message": message,
            "logprobs": self._logprobs(reply),
            "finish_reason": reply.finish_reason,
        }
        return {**self._head, "object": "chat.completion", "choices": [choice], "usage": _usage(reply)}

    async def events(self, chunks: Chunks) -> Pieces:
        speaks = self._asked.speaks
        texts = []
        opening = self._event(
            {"role": "assistant", "content": ""} | ({"audio": {"id": self._audio_id}} if speaks else {})
        )
        async for chunk, data in audio_formats.encoded(chunks, self._asked.format if speaks else "pcm"):
            events = opening
            opening = b""
            if chunk.text or chunk.logprobs:
                texts.append(chunk.text)
                delta = {"content": chunk.text} | ({"audio": {"transcript": chunk.text}} if speaks else {})
                events += self._event(delta, logprobs=self._logprobs(chunk))
            if data:
                events += self._event({"audio": {"data": b64(data)}})
            if chunk.images:
                events += self._event({"images": _image_parts(chunk)})
            if chunk.progress is not None:
                events += progress_comment(chunk.progress)
            yield events + (self._ending(chunk, "".join(texts)) if chunk.finish_reason else b"")

    def _ending(self, last: Chunk, text: str) -> bytes:
        events = [self._event({"tool_calls": [{"index": at, **call}]}) for at, call in enumerate(last.tool_calls)]
        events.append(self._event({"audio": self._keep(text)} if self._asked.speaks else {}, last.finish_reason))
        if self._asked.stream_options.include_usage:
            events.append(
                event({**self._head, "object": "chat.completion.chunk", "choices": [], "usage": _usage(last)})
            )
        return b"".join(events) + b"data: [DONE]\n\n"

    def _event(self, delta: dict[str, Any], reason: str | None = None, **more: Any) -> bytes:
        choice = {"index": 0, "delta": delta, **more, "finish_reason": reason}
        return event({**self._head, "object": "chat.completion.chunk", "choices": [choice]})

    def _logprobs(self, chunk: Chunk) -> dict[str, Any] | None:
        return {"content": chunk.logprobs, "refusal": None} if self._asked.logprobs else None

    def _keep(self, transcript: str) -> dict[str, int]:
        self._transcripts[self._audio_id] = transcript
        if len(self._transcripts) > REMEMBERED:
            del self._transcripts[next(iter(self._transcripts))]
        return {"expires_at": self._head["created"] + REMEMBERED_SECONDS}


def _image_parts(last: Chunk) -> list[dict[str, Any]]:
    """OpenAI has no field for them, so they are as OpenRouter gives them."""
    return [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{b64(png)}"}} for png in last.images]


def _usage(last: Chunk) -> dict[str, int]:
    inputs = last.num_input_tokens
    outputs = last.num_output_tokens
    return {"prompt_tokens": inputs, "completion_tokens": outputs, "total_tokens": inputs + outputs}
