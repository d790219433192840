"""The transcripts of a conversation's spoken turns."""

import asyncio
from typing import NamedTuple

from omnitriton.gateway import transcripts
from omnitriton.gateway.errors import ApiError
from omnitriton.gateway.realtime.config import Transcription
from omnitriton.gateway.realtime.connection import Connection
from omnitriton.gateway.realtime.conversation import Conversation, Item
from omnitriton.gateway.triton_client import whole
from omnitriton.sdk import Chunk

TRANSCRIPT = "conversation.item.input_audio_transcription"
WAITING_TURNS = 256  # past which the session reads no more until Triton catches up


class _Turn(NamedTuple):
    """It has no audio of its own, so that the conversation's limit on size covers what waits here."""

    item_id: str
    content_index: int
    wanted: Transcription | None  # by the client, when it was spoken


class Transcriber:
    """Owns the turns that wait for a transcript, on the gateway's event loop. One task takes them in order, so however
    many a client commits, they hold one stream.
    """

    def __init__(self, connection: Connection, conversation: Conversation) -> None:
        self._connection = connection
        self._conversation = conversation
        # A model that only reads is given each turn's transcript, so that none is transcribed twice.
        self._only_reads = bool(connection.status.get("transcriber"))
        self._turns: asyncio.Queue[_Turn] = asyncio.Queue(WAITING_TURNS)
        self._task: asyncio.Task[None] | None = None

    async def add(self, item: Item, wanted: Transcription | None) -> None:
        for at, part in enumerate(item.content or ()):
            if (part.audio or part.type == "input_audio") and (wanted or self._only_reads):
                self._task = self._task or self._connection.spawn(self._run())
                await self._turns.put(_Turn(item.id, at, wanted))

    async def wait_until_readable(self) -> None:
        """Until the model can be given every turn so far."""
        if self._only_reads:
            await self._turns.join()

    async def _run(self) -> None:
        while True:
            turn = await self._turns.get()
            place = {"item_id": turn.item_id, "content_index": turn.content_index}
            try:
                result = await self._transcribe(turn)
            except ApiError as error:
                self._connection.emit(f"{TRANSCRIPT}.failed", **place, error=error.error)
            else:
                if result and turn.wanted:
                    details = transcripts.details(result)
                    self._connection.emit(f"{TRANSCRIPT}.completed", **place, transcript=result.text, **details)
            self._turns.task_done()

    async def _transcribe(self, turn: _Turn) -> Chunk | None:
        """None if the item has been deleted."""
        if not (part := self._conversation.part(turn.item_id, turn.content_index)):
            return None
        if not part.audio:
            return Chunk(part.transcript or "")
        spoken = self._connection.status["languages"]
        hints = turn.wanted or Transcription()
        options = hints.options()
        options["language"] = options["language"] or (spoken[0] if len(spoken) == 1 else None)
        triton = self._connection.state.triton
        result = await whole(transcripts.transcribe(triton, part.audio.encode(), options, hints.names(), "prompt"))
        part.transcript = result.text
        part.audio = None if self._only_reads else part.audio
        return result
