"""A session of type `transcription`: audio in, and each turn's words out while it is still being spoken."""

import asyncio
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from omnitriton.gateway import audio_formats, transcripts
from omnitriton.gateway.errors import ApiError, bad
from omnitriton.gateway.realtime import events, trials
from omnitriton.gateway.realtime.config import CaptionConfig, Input, Transcription, from_beta
from omnitriton.gateway.realtime.connection import Connection
from omnitriton.gateway.realtime.conversation import Item, Part
from omnitriton.gateway.realtime.transcriber import TRANSCRIPT
from omnitriton.gateway.realtime.vad import CaptionListener, Cut, Started, Stopped
from omnitriton.gateway.serialization import new_id, parse
from omnitriton.gateway.triton_client import whole
from omnitriton.sdk import Chunk
from omnitriton.text.subtitles import is_unspaced

WAITING_PIECES = 256  # about half an hour of audio, past which the session reads no more until Triton catches up
MOST_PIECES = 5  # of one item, where the server ends turns: about half a minute
MOST_UNCOMMITTED_PIECES = 600  # where the client ends them: about an hour


@dataclass
class _Turn:
    """One item, from its first audio to its `completed` event."""

    id: str = field(default_factory=lambda: new_id("item_"))
    pieces: int = 0
    transcript: Chunk = field(default_factory=Chunk)  # so far
    abandoned: bool = False  # it was cleared, or has failed


class _Piece(NamedTuple):
    turn: _Turn
    pcm: bytes
    settings: Input  # as they were when it was spoken
    last: bool


class Captions:
    """Owns a transcription session's settings, input buffer and pieces that wait for Triton, and keeps nothing of a
    finished turn. The gateway's event loop runs it. One task transcribes the pieces, so their events are in order.
    """

    front = "transcribe"

    def __init__(self, connection: Connection, config: CaptionConfig | None = None) -> None:
        self.config = config or CaptionConfig()
        self._connection = connection
        self._emit = connection.emit
        self._listener = self._new_listener()
        self._turn = _Turn()
        self._previous_id: str | None = None
        self._appended = False  # since the client last committed or cleared
        self._pieces: asyncio.Queue[_Piece] = asyncio.Queue(WAITING_PIECES)
        self._transcriber: asyncio.Task[None] | None = None

    @staticmethod
    def defaults(status: dict[str, Any]) -> CaptionConfig:
        return CaptionConfig()

    async def handle(self, event: dict[str, Any]) -> None:
        if self._turn.abandoned:  # what follows is another item
            self._turn = _Turn()
        match event["type"]:
            case "session.update":
                await self._update(parse(events.Update, event).session)
                self._connection.emit_session("session.updated", self.config.shown())
            case "transcription_session.update":
                await self._update(from_beta(parse(events.Update, event).session))
                self._connection.emit_session("transcription_session.updated", self.config.shown_as_beta())
            case "input_audio_buffer.append":
                await self._listen(parse(events.Append, event).audio)
            case "input_audio_buffer.commit":
                # Some clients commit a turn that the server has just ended, and stop at any error.
                if not self._appended:
                    raise ApiError(400, "the buffer holds no audio", code="input_audio_buffer_commit_empty")
                self._appended = False
                await self._commit(self._listener.take())
            case "input_audio_buffer.clear":
                self._clear()
                self._emit("input_audio_buffer.cleared")
            case unknown:
                raise bad("type", f"a transcription session has no event {unknown[:80]!r}")

    def _new_listener(self) -> CaptionListener:
        """Whisper's stage finds speech for itself, and in a fainter voice. Other models put words to silence."""
        return CaptionListener(self.config.audio.input.format, not self._connection.status.get("transcriber"))

    async def _update(self, changes: dict[str, Any]) -> None:
        config = self.config.updated(changes)
        await trials.check(self._connection.state.triton, config, self.config)
        self.config = config
        if self.config.audio.input.format != self._listener.format:
            self._clear()
            self._listener = self._new_listener()

    def _clear(self) -> None:
        self._listener.take()
        self._turn.abandoned = True
        self._appended = False

    async def _listen(self, data: bytes) -> None:
        detection = self.config.audio.input.turn_detection
        boundaries = await asyncio.to_thread(self._listener.add, data, detection)
        self._appended |= bool(data)
        for boundary in boundaries:
            match boundary:
                case Started():
                    self._emit(
                        "input_audio_buffer.speech_started", audio_start_ms=boundary.at_ms, item_id=self._turn.id
                    )
                case Stopped():
                    self._emit("input_audio_buffer.speech_stopped", audio_end_ms=boundary.at_ms, item_id=self._turn.id)
                    await self._commit(boundary.pcm)
                case Cut() if self._turn.pieces + 1 >= (MOST_PIECES if detection else MOST_UNCOMMITTED_PIECES):
                    await self._commit(boundary.pcm)
                case Cut():
                    await self._queue(boundary.pcm, last=False)

    async def _commit(self, pcm: bytes) -> None:
        item = Item(id=self._turn.id, type="message", role="user", content=[Part(type="input_audio", audio=None)])
        self._emit("input_audio_buffer.committed", previous_item_id=self._previous_id, item_id=item.id)
        for step in ("added", "done"):
            self._emit(f"conversation.item.{step}", previous_item_id=self._previous_id, item=item.shown())
        await self._queue(pcm, last=True)
        self._previous_id = item.id
        self._turn = _Turn()

    async def _queue(self, pcm: bytes, last: bool) -> None:
        self._transcriber = self._transcriber or self._connection.spawn(self._transcribe_pieces())
        self._turn.pieces += 1
        await self._pieces.put(_Piece(self._turn, pcm, self.config.audio.input, last))

    async def _transcribe_pieces(self) -> None:
        while True:
            piece = await self._pieces.get()
            if not piece.turn.abandoned:
                await self._caption(piece)
            await self._connection.wait_for_client()

    async def _caption(self, piece: _Piece) -> None:
        turn = piece.turn
        place = {"item_id": turn.id, "content_index": 0}
        try:
            result = await self._transcribe(piece) if piece.pcm else Chunk()
        except ApiError as error:
            turn.abandoned = True
            self._emit(f"{TRANSCRIPT}.failed", **place, error=error.error)
            return
        delta = _continuation(turn.transcript.text, result.text)
        turn.transcript = replace(
            turn.transcript,
            text=turn.transcript.text + delta,
            language=turn.transcript.language or result.language,
            num_input_tokens=turn.transcript.num_input_tokens + result.num_input_tokens,
            num_output_tokens=turn.transcript.num_output_tokens + result.num_output_tokens,
        )
        if delta and not turn.abandoned:
            self._emit(f"{TRANSCRIPT}.delta", **place, delta=delta)
        if piece.last:
            details = transcripts.details(turn.transcript)
            self._emit(f"{TRANSCRIPT}.completed", **place, transcript=turn.transcript.text, **details)

    async def _transcribe(self, piece: _Piece) -> Chunk:
        hints = piece.settings.transcription or Transcription()
        file = audio_formats.wav(piece.pcm, piece.settings.format.rate)
        triton = self._connection.state.triton
        return await whole(transcripts.transcribe(triton, file, hints.options(), hints.names(), optional="prompt"))


def _continuation(earlier: str, text: str) -> str:
    """`text`, with the space that it needs after `earlier`."""
    text = text.strip()
    spaced = earlier and text and not (is_unspaced(earlier[-1]) or is_unspaced(text[0]))
    return f" {text}" if spaced else text
