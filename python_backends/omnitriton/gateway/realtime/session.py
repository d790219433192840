"""A session of type `realtime`: a conversation, with at most one response at a time."""

import asyncio
from typing import Any

from omnitriton.gateway import audio_formats
from omnitriton.gateway.errors import ApiError, bad
from omnitriton.gateway.realtime import answer, events, trials
from omnitriton.gateway.realtime.config import Config, Detection
from omnitriton.gateway.realtime.connection import Connection
from omnitriton.gateway.realtime.context import Context
from omnitriton.gateway.realtime.conversation import Conversation, Item, Part
from omnitriton.gateway.realtime.response import Response
from omnitriton.gateway.realtime.transcriber import Transcriber
from omnitriton.gateway.realtime.vad import Listener, Started, Stopped
from omnitriton.gateway.serialization import b64, new_id, parse

SILENT_TURN = "(The user has said nothing for a while.)"


class Session:
    """Owns a conversation's settings, items, input buffer and response. The gateway's event loop runs it, and only
    voice-activity detection goes to a worker thread.
    """

    front = "chat"

    def __init__(self, connection: Connection, config: Config | None = None) -> None:
        self._connection = connection
        self._emit = connection.emit
        self._triton = connection.state.triton
        self._status = connection.status
        self.config = config or self.defaults(self._status)
        self._listener = Listener(self.config.audio.input.format)
        self._conversation = Conversation()
        self._transcriber = Transcriber(connection, self._conversation)
        self._active: tuple[Response, asyncio.Task[None]] | None = None
        self._response_pending = False  # a turn ended during a response that it was not allowed to interrupt
        self._turn_id = new_id("item_")  # of the turn in the buffer
        self._idle_from_ms = 0  # in the input audio: when the last turn ended, or the last reply will have been played

    @staticmethod
    def defaults(status: dict[str, Any]) -> Config:
        return Config(output_modalities=["audio" if "audio" in status["outputs"] else "text"])

    async def handle(self, event: dict[str, Any]) -> None:
        match event["type"]:
            case "session.update":
                await self._update(parse(events.Update, event).session)
            case "input_audio_buffer.append":
                await self._listen(parse(events.Append, event).audio)
            case "input_audio_buffer.commit":
                pcm = self._listener.take()
                if not pcm:
                    raise ApiError(400, "the buffer holds no audio", code="input_audio_buffer_commit_empty")
                await self._commit(self._recording(pcm))
            case "input_audio_buffer.clear":
                self._listener.take()
                self._emit("input_audio_buffer.cleared")
            case "conversation.item.create":
                created = parse(events.Create, event)
                await self._add(await self._received(created.item), created.previous_item_id)
            case "conversation.item.retrieve":
                at = self._conversation.find(parse(events.Named, event).item_id, code="item_retrieve_invalid_item_id")
                self._emit("conversation.item.retrieved", item=self._conversation.items[at].shown())
            case "conversation.item.truncate":
                self._truncate(parse(events.Truncate, event))
            case "conversation.item.delete":
                self._delete(parse(events.Named, event).item_id)
            case "response.create":
                asked = parse(events.Respond, event).response or events.Asked()
                for item in asked.input or ():
                    await self._received(item)
                self._respond(asked)
            case "response.cancel":
                if not self._active or parse(events.Cancel, event).response_id not in (None, self._active[0].id):
                    raise ApiError(400, "Cancellation failed: no such response", code="response_cancel_not_active")
                self._cancel("client_cancelled")
            case unknown:
                raise bad("type", f"there is no event {unknown[:80]!r}")

    async def _update(self, changes: dict[str, Any]) -> None:
        config = self.config.updated(changes)
        await trials.check(self._triton, config, self.config)
        if config.audio.input.format != self._listener.format:
            self._listener = Listener(config.audio.input.format)
        if config.audio.input != self.config.audio.input:
            self._idle_from_ms = self._listener.heard_ms
        self.config = config
        self._connection.emit_session("session.updated", self.config.shown())

    async def _listen(self, data: bytes) -> None:
        detection = self.config.audio.input.turn_detection
        for boundary in await asyncio.to_thread(self._listener.add, data, detection):
            assert detection
            match boundary:
                case Started():
                    self._emit(
                        "input_audio_buffer.speech_started", audio_start_ms=boundary.at_ms, item_id=self._turn_id
                    )
                    if detection.interrupt_response:
                        self._cancel("turn_detected")
                case Stopped():
                    self._emit("input_audio_buffer.speech_stopped", audio_end_ms=boundary.at_ms, item_id=self._turn_id)
                    await self._commit(self._recording(boundary.pcm))
                    self._response_pending |= detection.create_response
                    self._respond_if_pending()
        if detection:
            await self._prompt_if_idle(detection)

    async def _prompt_if_idle(self, detection: Detection) -> None:
        """The clock is the input audio. It does not run out while a response or a tool's result is awaited."""
        items = self._conversation.items
        if not detection.idle_timeout_ms or self._active or self._listener.speaking:
            return
        if items and items[-1].type == "function_call":
            self._idle_from_ms = max(self._idle_from_ms, self._listener.heard_ms)
        span = {"audio_start_ms": self._idle_from_ms, "audio_end_ms": self._listener.heard_ms}
        if self._listener.heard_ms - self._idle_from_ms >= detection.idle_timeout_ms:
            self._emit("input_audio_buffer.timeout_triggered", **span, item_id=self._turn_id)
            await self._commit(Part(type="input_audio", text=SILENT_TURN, audio=None))
            self._response_pending |= detection.create_response
            self._respond_if_pending()

    def _recording(self, pcm: bytes) -> Part:
        return Part(type="input_audio", audio=b64(audio_formats.wav(pcm, self._listener.format.rate)))

    async def _commit(self, part: Part) -> None:
        item = Item(id=self._turn_id, type="message", role="user", content=[part])
        self._turn_id = new_id("item_")
        previous = self._conversation.items[-1].id if self._conversation.items else None
        self._emit("input_audio_buffer.committed", previous_item_id=previous, item_id=item.id)
        await self._add(item)

    async def _received(self, item: Item) -> Item:
        """A client's item, with its media as files."""
        fetcher = self._connection.state.fetcher()
        for at, part in enumerate(item.content or ()):
            if part.audio and item.role == "user":
                pcm = self._listener.decoded(parse(events.Append, {"audio": part.audio}).audio)
                part.audio = self._recording(pcm).audio
            else:
                part.audio = None
            if part.image_url:
                if "image" not in self._status["inputs"]:
                    raise bad(f"item.content[{at}].image_url", f"{self._connection.model} does not take images")
                if item.role != "user":
                    raise bad(f"item.content[{at}].image_url", "only the user's turns may hold pictures")
                part.image_url = await fetcher.data_url(part.image_url, f"item.content[{at}].image_url")
        if item.size > (limit := self._connection.state.max_body_bytes // 2):  # more would push out all the others
            raise ApiError(413, f"item {item.id[:80]} is too large: the limit is {limit} bytes", "item")
        return item

    async def _add(self, item: Item, after: str | None = None) -> None:
        self._conversation.add(item, after)
        self._idle_from_ms = max(self._idle_from_ms, self._listener.heard_ms)
        for step in ("added", "done"):
            self._emit(f"conversation.item.{step}", previous_item_id=self._conversation.before(item), item=item.shown())
        while excess := self._conversation.excess(self._connection.state.max_body_bytes):
            for each in excess:
                self._delete(each.id)
        await self._transcriber.add(item, self.config.audio.input.transcription)

    def _truncate(self, asked: events.Truncate) -> None:
        item = self._conversation.items[self._conversation.find(asked.item_id)]
        if item.status == "in_progress":
            self._cancel("client_cancelled")
        heard_ms = item.truncate(asked.audio_end_ms, self.config.audio.output.speed)
        self._idle_from_ms = self._listener.heard_ms
        self._emit("conversation.item.truncated", item_id=item.id, content_index=0, audio_end_ms=heard_ms)

    def _delete(self, name: str) -> None:
        self._conversation.remove(name)
        self._emit("conversation.item.deleted", item_id=name)

    def _respond_if_pending(self) -> None:
        if self._response_pending and not self._active:
            self._respond(events.Asked())

    def _respond(self, asked: events.Asked) -> None:
        if self._active:
            raise ApiError(400, "a response is in progress", code="conversation_already_has_active_response")
        config = self.config.updated(
            {key: value for key, value in (asked.model_extra or {}).items() if value is not None}
        )
        reply = Response(
            config, asked.metadata, None if asked.conversation == "none" else self._conversation, self._emit
        )
        items = Context(self._connection, self._conversation, config) if asked.input is None else asked.input
        self._active = (reply, self._connection.spawn(self._answer(reply, items)))
        self._response_pending = False

    async def _answer(self, reply: Response, items: Context | list[Item]) -> None:
        try:
            if isinstance(items, Context):
                await self._transcriber.wait_until_readable()
                await answer.to_conversation(self._connection, reply, items)
            else:
                await answer.to_input(self._connection, reply, items)
        except ApiError as error:
            reply.end("failed", error=error.error)
        else:
            reply.finish()
        self._active = None
        self._idle_from_ms = self._listener.heard_ms + round(reply.spoken_ms)
        self._respond_if_pending()

    def _cancel(self, reason: str) -> None:
        if self._active:
            reply, task = self._active
            self._active = None
            self._response_pending = False
            task.cancel()
            reply.end("cancelled", reason=reason)
            self._idle_from_ms = self._listener.heard_ms
