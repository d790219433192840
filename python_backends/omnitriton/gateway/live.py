"""`/v1/audio/speech/stream`: a WebSocket that speaks text while more is coming. Its events are vLLM-Omni's."""

import asyncio
from collections.abc import AsyncIterator
from typing import NamedTuple

from fastapi import WebSocket

from omnitriton.gateway import encoding, framing, sockets
from omnitriton.gateway.errors import ApiError, bad
from omnitriton.gateway.framing import parse, usage
from omnitriton.gateway.speech import NAMES, Speaking

router = framing.router()


class Config(Speaking):
    response_format: encoding.Format = "wav"

    passed_over = Speaking.passed_over | {"type", "stream_audio", "split_granularity"}


class _Utterance(NamedTuple):
    config: Config
    texts: asyncio.Queue[str | None]  # None is the end

    async def pieces(self) -> AsyncIterator[str]:
        while (text := await self.texts.get()) is not None:
            yield text


@router.websocket("/audio/speech/stream")
async def live(socket: WebSocket) -> None:
    """Utterances are spoken in turn. Reading goes on meanwhile, so that a hang-up is seen at once."""
    await socket.app.state.tritons.serving("speech_live", None)
    await socket.accept()
    utterances: asyncio.Queue[_Utterance] = asyncio.Queue(8)
    try:
        await sockets.together(_read(socket, utterances), _speak(socket, utterances))
    except ApiError as error:
        await socket.send_json({"type": "error", "message": error.detail, "error": error.error})
        await socket.close(1008 if error.status_code < 500 else 1011)


async def _read(socket: WebSocket, utterances: asyncio.Queue[_Utterance]) -> None:
    config, current, size, limit = Config(), None, 0, socket.app.state.max_body_bytes
    async for frame in sockets.frames(socket):
        if (size := size + len(frame)) > limit:
            raise ApiError(413, f"the utterance is too large: the limit is {limit} bytes")
        match event := sockets.as_event(frame):
            case {"type": "session.config"} if not current:
                config = parse(Config, event)
            case {"type": "input.text", "text": str()} | {"type": "input.done"}:
                if not current:
                    await utterances.put(current := _Utterance(config, asyncio.Queue()))
                current.texts.put_nowait(event["text"] if event["type"] == "input.text" else None)
                current, size = (current, size) if event["type"] == "input.text" else (None, 0)
            case _:
                raise bad("type", "expected input.text with a text, input.done, or session.config before the text")


async def _speak(socket: WebSocket, utterances: asyncio.Queue[_Utterance]) -> None:
    while True:
        await _utter(socket, await utterances.get())
        await socket.send_json({"type": "session.done", "total_sentences": 1})


async def _utter(socket: WebSocket, utterance: _Utterance) -> None:
    state, kind, rate = socket.app.state, utterance.config.response_format, utterance.config.sample_rate
    options, size = await utterance.config.options(state), 0
    start = {"type": "audio.start", "sentence_index": 0, "sentence_text": "", "format": kind, "sample_rate": rate}
    chunks = state.tritons.stream("speech_live", lambda client: client.speak_live(utterance.pieces(), **options), NAMES)
    async for chunk, data in encoding.encoded(chunks, kind, rate):
        if data and not size:
            await socket.send_json(start)
        if data:
            size += len(data)
            await socket.send_bytes(data)
        if chunk.finish_reason:
            ending = {"total_bytes": size, "finish_reason": chunk.finish_reason, "usage": usage(chunk)}
            await socket.send_json({"type": "audio.done", "sentence_index": 0, "error": False, **ending})
