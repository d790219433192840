"""A realtime WebSocket: the client's events in order, the server's on their way out, and the tasks that make them."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import pydantic_core
from fastapi import WebSocket

from omnitriton.gateway import websockets
from omnitriton.gateway.errors import ApiError
from omnitriton.gateway.serialization import new_id

BACKLOG = 256  # unsent events, past which a session waits for its client

Handler = Callable[[dict[str, Any]], Awaitable[None]]


class Connection:
    """Owns one WebSocket, its unsent events and its session's tasks. The gateway's event loop runs it."""

    def __init__(self, socket: WebSocket, model: str, status: dict[str, Any]) -> None:
        self.state = socket.app.state
        self.model = model
        self.status = status
        self.tasks: set[asyncio.Task[None]] = set()
        self._id = new_id("sess_")
        self._socket = socket
        self._outbox: asyncio.Queue[str] = asyncio.Queue()
        self._faults: asyncio.Queue[BaseException] = asyncio.Queue()

    async def run(self, handle: Handler) -> None:
        try:
            await websockets.together(self._read(handle), self._write(), self._raise_fault())
        finally:
            self.cancel_tasks()

    def emit(self, kind: str, **fields: Any) -> None:
        self._outbox.put_nowait(pydantic_core.to_json({"type": kind, "event_id": new_id("event_"), **fields}).decode())

    def emit_session(self, kind: str, settings: dict[str, Any]) -> None:
        self.emit(kind, session={"id": self._id, "object": "realtime.session", "model": self.model, **settings})

    async def wait_for_client(self) -> None:
        if self._outbox.qsize() > BACKLOG:
            await self._outbox.join()

    def spawn(self, job: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(job)
        self.tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def cancel_tasks(self) -> None:
        for task in self.tasks:
            task.cancel()

    def _ended(self, task: asyncio.Task[None]) -> None:
        self.tasks.discard(task)
        if not task.cancelled() and (fault := task.exception()):
            self._faults.put_nowait(fault)

    async def _raise_fault(self) -> None:
        """A task's fault is logged and ends the connection, whose client would otherwise wait for ever."""
        raise await self._faults.get()

    async def _read(self, handle: Handler) -> None:
        async for frame in websockets.frames(self._socket):
            event: dict[str, Any] = {}
            try:
                event = websockets.as_event(frame)
                await handle(event)
            except ApiError as error:
                cause = event.get("event_id")
                self.emit("error", error=error.error | {"event_id": cause if isinstance(cause, str) else None})
            await self.wait_for_client()

    async def _write(self) -> None:
        while True:
            await self._socket.send_text(await self._outbox.get())
            self._outbox.task_done()
