"""`/v1/audio/speech/stream`: a WebSocket that speaks text while more is coming. Its events are vLLM-Omni's."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from itertools import count
from typing import NamedTuple

from fastapi import WebSocket

from omnitriton.gateway import audio_formats, serialization, websockets
from omnitriton.gateway.errors import ApiError, bad
from omnitriton.gateway.routes.speech import NAMES, Speaking
from omnitriton.gateway.serialization import parse, usage

PIECE_EVERY = 0.005  # seconds, at least

router = serialization.router()


class Config(Speaking):
    response_format: audio_formats.Format = "wav"

    passed_over = Speaking.passed_over | {"type", "stream_audio", "split_granularity"}


class _Utterance(NamedTuple):
    config: Config
    texts: asyncio.Queue[str | None]  # None is the end

    async def pieces(self) -> AsyncIterator[str]:
        """Each is a request to Triton, so what has gathered goes as one, and the next waits a little."""
        while True:
            gathered = [await self.texts.get(), *(self.texts.get_nowait() for _ in range(self.texts.qsize()))]
            if text := "".join(filter(None, gathered)):
                yield text
            if None in gathered:
                return
            await asyncio.sleep(PIECE_EVERY)


Utterances = asyncio.Queue[_Utterance | None]  # None closes the socket


@router.websocket("/audio/speech/stream")
async def live(socket: WebSocket) -> None:
    """Utterances are spoken in turn. Reading goes on meanwhile, so that a hang-up is seen at once."""
    await socket.app.state.triton.serving("speech_live", None)
    await socket.accept()
    utterances: Utterances = asyncio.Queue(8)
    try:
        await websockets.together(_read(socket, utterances), _speak(socket, utterances))
    except ApiError as error:
        await socket.send_json({"type": "error", "message": error.detail, "error": error.error})
        await socket.close(1008 if error.status_code < 500 else 1011)


async def _read(socket: WebSocket, utterances: Utterances) -> None:
    config = Config()
    current: _Utterance | None = None
    size = 0
    limit = socket.app.state.max_body_bytes
    closing = False
    async for frame in websockets.frames(socket):
        if closing:  # only a hang-up matters now
            continue
        size += len(frame)
        if size > limit:
            raise ApiError(413, f"the utterance is too large: the limit is {limit} bytes")
        match event := websockets.as_event(frame):
            case {"type": "session.config"} if not current:
                config = parse(Config, event)
            case {"type": "input.text", "text": str()} | {"type": "input.done"}:
                if not current:
                    current = _Utterance(config, asyncio.Queue())
                    await utterances.put(current)
                current.texts.put_nowait(event["text"] if event["type"] == "input.text" else None)
                if event["type"] == "input.done":
                    current = None
                    size = 0
            case {"type": "session.close"}:
                closing = True
                if current:
                    current.texts.put_nowait(None)
                await utterances.put(None)
            case _:
                expected = "input.text with a text, input.done, session.close, or session.config before the text"
                raise bad("type", f"expected {expected}")


async def _speak(socket: WebSocket, utterances: Utterances) -> None:
    for index in count():
        if not (utterance := await utterances.get()):
            return await socket.close()
        await _utter(socket, utterance, index)
        await socket.send_json({"type": "session.done", "utterance_index": index, "total_sentences": 1})


async def _utter(socket: WebSocket, utterance: _Utterance, index: int) -> None:
    state = socket.app.state
    kind = utterance.config.response_format
    rate = utterance.config.rate
    options = await utterance.config.options(state)
    size = 0
    place = {"utterance_index": index, "sentence_index": 0}
    start = {"type": "audio.start", **place, "sentence_text": "", "format": kind, "sample_rate": rate}
    chunks = state.triton.stream("speech_live", lambda client: client.speak_live(utterance.pieces(), **options), NAMES)
    async with aclosing(chunks):  # or a hang-up in mid-send would leave the work to the garbage collector
        async for chunk, data in audio_formats.encoded(chunks, kind, rate):
            if data and not size:
                await socket.send_json(start)
            if data:
                size += len(data)
                await socket.send_bytes(data)
            if chunk.finish_reason:
                ending = {"total_bytes": size, "finish_reason": chunk.finish_reason, "usage": usage(chunk)}
                await socket.send_json({"type": "audio.done", **place, "error": False, **ending})
