"""One connection: it takes the client's events in order, and runs at most one response at a time."""

import asyncio
from collections.abc import Coroutine
from typing import Any

import pydantic_core
from fastapi import WebSocket

from omnitriton.gateway import encoding, sockets
from omnitriton.gateway.errors import ApiError, bad
from omnitriton.gateway.framing import b64, new_id, parse, usage
from omnitriton.gateway.realtime import events
from omnitriton.gateway.realtime.config import Config
from omnitriton.gateway.realtime.conversation import Conversation, Item, Part, messages
from omnitriton.gateway.realtime.listening import Listener, Started, Stopped
from omnitriton.gateway.realtime.reply import Reply
from omnitriton.gateway.tritons import whole

BACKLOG = 256  # unsent events, past which the session waits for its client
TOO_LONG = "and the context holds"  # in Triton's refusal of a prompt that does not fit


class Session:
    def __init__(self, socket: WebSocket, model: str, status: dict[str, Any]) -> None:
        self._socket, self._tritons, self._status = socket, socket.app.state.tritons, status
        self._head = {"id": new_id("sess_"), "object": "realtime.session", "model": model}
        self._config = Config(output_modalities=["audio" if "audio" in status["outputs"] else "text"])
        self._listener, self._conversation = Listener(self._config.audio.input.format), Conversation()
        self._outbox: asyncio.Queue[str] = asyncio.Queue()
        self._tasks: set[asyncio.Task[None]] = set()
        self._active: tuple[Reply, asyncio.Task[None]] | None = None
        self._owed = False  # a turn ended during a response that it was not allowed to interrupt
        self._turn_id = new_id("item_")  # of the turn in the buffer

    async def run(self) -> None:
        self._emit("session.created", session=self._head | self._config.shown())
        try:
            await sockets.together(self._read(), self._write())
        finally:
            for task in self._tasks:
                task.cancel()

    async def _read(self) -> None:
        async for frame in sockets.frames(self._socket):
            event: dict[str, Any] = {}
            try:
                await self._handle(event := sockets.as_event(frame))
            except ApiError as error:
                cause = event.get("event_id")
                self._emit("error", error=error.error | {"event_id": cause if isinstance(cause, str) else None})
            await self._keep_pace()

    async def _write(self) -> None:
        while True:
            await self._socket.send_text(await self._outbox.get())
            self._outbox.task_done()

    def _emit(self, kind: str, **fields: Any) -> None:
        self._outbox.put_nowait(pydantic_core.to_json({"type": kind, "event_id": new_id("event_"), **fields}).decode())

    async def _keep_pace(self) -> None:
        if self._outbox.qsize() > BACKLOG:
            await self._outbox.join()

    def _spawn(self, job: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(job))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _handle(self, event: dict[str, Any]) -> None:
        match event["type"]:
            case "session.update":
                self._update(parse(events.Update, event).session)
            case "input_audio_buffer.append":
                await self._listen(parse(events.Append, event).audio)
            case "input_audio_buffer.commit":
                if not (pcm := self._listener.take()):
                    raise ApiError(400, "the buffer holds no audio", code="input_audio_buffer_commit_empty")
                self._commit(pcm)
            case "input_audio_buffer.clear":
                self._listener.take()
                self._emit("input_audio_buffer.cleared")
            case "conversation.item.create":
                created = parse(events.Create, event)
                self._add(await self._received(created.item), created.previous_item_id)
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

    def _update(self, changes: dict[str, Any]) -> None:
        self._config = self._config.updated(changes)
        if self._config.audio.input.format != self._listener.format:
            self._listener = Listener(self._config.audio.input.format)
        self._emit("session.updated", session=self._head | self._config.shown())

    async def _listen(self, data: bytes) -> None:
        detection = self._config.audio.input.turn_detection
        for heard in await asyncio.to_thread(self._listener.add, data, detection):
            assert detection
            match heard:
                case Started():
                    self._emit("input_audio_buffer.speech_started", audio_start_ms=heard.at_ms, item_id=self._turn_id)
                    if detection.interrupt_response:
                        self._cancel("turn_detected")
                case Stopped():
                    self._emit("input_audio_buffer.speech_stopped", audio_end_ms=heard.at_ms, item_id=self._turn_id)
                    self._commit(heard.pcm)
                    self._owed |= detection.create_response
                    self._pay()

    def _commit(self, pcm: bytes) -> None:
        part = Part(type="input_audio", audio=b64(encoding.wav(pcm, self._listener.format.rate)))
        item, self._turn_id = Item(id=self._turn_id, type="message", role="user", content=[part]), new_id("item_")
        previous = self._conversation.items[-1].id if self._conversation.items else None
        self._emit("input_audio_buffer.committed", previous_item_id=previous, item_id=item.id)
        self._add(item)

    async def _received(self, item: Item) -> Item:
        """A client's item, with its media as files."""
        fetcher = self._socket.app.state.fetcher()
        for at, part in enumerate(item.content or ()):
            if part.audio and item.role == "user":
                pcm = self._listener.decoded(parse(events.Append, {"audio": part.audio}).audio)
                part.audio = b64(encoding.wav(pcm, self._listener.format.rate))
            else:
                part.audio = None
            if part.image_url:
                if "image" not in self._status["inputs"]:
                    raise bad(f"item.content[{at}].image_url", f"{self._head['model']} does not take images")
                part.image_url = await fetcher.data_url(part.image_url, f"item.content[{at}].image_url")
        return item

    def _add(self, item: Item, after: str | None = None) -> None:
        self._conversation.add(item, after)
        for step in ("added", "done"):
            self._emit(f"conversation.item.{step}", previous_item_id=self._conversation.before(item), item=item.shown())
        for at, part in enumerate(item.content or ()):
            if part.audio and (self._config.audio.input.transcription or self._status.get("transcriber")):
                self._spawn(self._transcribe(part, item.id, at))
        items, limit = self._conversation.items, self._socket.app.state.max_body_bytes
        while len(items) > 1 and sum(each.size for each in items) > limit:
            self._delete(items[0].id)

    async def _transcribe(self, part: Part, item_id: str, at: int) -> None:
        """A model that only reads is given the transcript from then on, so that no turn is transcribed twice."""
        wanted, file, spoken = (
            self._config.audio.input.transcription,
            (part.audio or "").encode(),
            self._status["languages"],
        )
        language = (wanted and wanted.language) or (spoken[0] if len(spoken) == 1 else None)
        name, place = "conversation.item.input_audio_transcription", {"item_id": item_id, "content_index": at}
        try:
            heard = await whole(
                self._tritons.stream("transcribe", lambda client: client.transcribe(file, language=language), {})
            )
        except ApiError as error:
            self._emit(f"{name}.failed", **place, error=error.error)
            return
        part.transcript, part.audio = heard.text, None if self._status.get("transcriber") else part.audio
        if wanted:
            self._emit(f"{name}.completed", **place, transcript=heard.text, usage={"type": "tokens", **usage(heard)})

    def _truncate(self, asked: events.Truncate) -> None:
        item = self._conversation.items[self._conversation.find(asked.item_id)]
        if item.status == "in_progress":
            self._cancel("client_cancelled")
        heard_ms = item.truncate(asked.audio_end_ms, self._config.audio.output.speed)
        self._emit("conversation.item.truncated", item_id=item.id, content_index=0, audio_end_ms=heard_ms)

    def _delete(self, name: str) -> None:
        self._conversation.remove(name)
        self._emit("conversation.item.deleted", item_id=name)

    def _pay(self) -> None:
        if self._owed and not self._active:
            self._respond(events.Asked())

    def _respond(self, asked: events.Asked) -> None:
        if self._active:
            raise ApiError(400, "a response is in progress", code="conversation_already_has_active_response")
        config = self._config.updated(
            {key: value for key, value in (asked.model_extra or {}).items() if value is not None}
        )
        reply = Reply(config, asked.metadata, None if asked.conversation == "none" else self._conversation, self._emit)
        items = list(self._conversation.items) if asked.input is None else asked.input
        transcripts = set(self._tasks) if self._status.get("transcriber") else set()
        self._active, self._owed = (reply, self._spawn(self._answer(reply, items, transcripts))), False

    async def _answer(self, reply: Reply, items: list[Item], transcripts: set[asyncio.Task[None]]) -> None:
        try:
            if transcripts:
                await asyncio.wait(transcripts)
            await self._generate(reply, [item for item in items if item.id not in self._conversation.forgotten])
        except ApiError as error:
            reply.end("failed", error=error.error)
        else:
            reply.finish()
        self._active = None
        self._pay()

    async def _generate(self, reply: Reply, items: list[Item]) -> None:
        """If the conversation has outgrown the context, its older half is forgotten, and it is tried again."""
        if not (turns := messages(reply.config.instructions, items)):
            return
        chunks = self._tritons.stream("chat", lambda client: client.chat(messages=turns, **reply.config.options()), {})
        try:
            async for chunk, pcm in encoding.encoded(chunks, "pcm", reply.config.audio.output.format.rate):
                reply.add(chunk, pcm)
                await self._keep_pace()
        except ApiError as error:
            said = [item.id for item in items if item.role != "system"]
            if TOO_LONG not in error.detail or reply.begun or len(said) < 2:
                raise
            self._conversation.forgotten.update(said[: len(said) // 2])
            await self._generate(reply, [item for item in items if item.id not in self._conversation.forgotten])

    def _cancel(self, reason: str) -> None:
        if self._active:
            (reply, task), self._active, self._owed = self._active, None, False
            task.cancel()
            reply.end("cancelled", reason=reason)
