"""A response that is written while it is being made."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing

from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from omnitriton.gateway.errors import ApiError
from omnitriton.gateway.serialization import SSE, Pieces, event
from omnitriton.sdk import wire

logger = logging.getLogger(__name__)


def _error_event(error: ApiError) -> bytes:
    return event({"type": "error", "error": error.error})


class Streamed(Response):
    """Owns one response's unwritten pieces and the task that writes them, on the gateway's event loop.

    The status waits for the first piece, so a refusal is a 4xx. A later failure leaves the body unfinished. Triton
    keeps all that is unread, and cannot tell. So pieces are taken as they come and wait here, to be counted.
    """

    def __init__(self, pieces: Pieces, media_type: str, failure: Callable[[ApiError], bytes] = _error_event) -> None:
        """`failure` writes the last event of an SSE stream that fails."""
        self._pieces = pieces
        self._failure = failure
        self.media_type = media_type
        self.status_code = 200
        self.background = None
        self.init_headers({"cache-control": "no-store", "x-accel-buffering": "no"})
        self._backlog: asyncio.Queue[Message | None] = asyncio.Queue()
        self._behind = 0  # bytes in the backlog

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        first = await anext(self._pieces, b"")
        state = scope["app"].state
        writer = asyncio.create_task(self._write(send))
        state.triton.streams += 1
        try:
            async with aclosing(self._pieces):
                await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
                await send(_body(first))
                if not await self._collect(state.max_body_bytes):
                    return
            self._backlog.put_nowait(None)
            await writer
        finally:
            state.triton.streams -= 1
            writer.cancel()

    async def _collect(self, limit: int) -> bool:
        """False if the client is to be dropped."""
        try:
            async for piece in self._pieces:
                if self._behind > limit:
                    logger.warning("request %s was cancelled: its client fell too far behind", wire.REQUEST_ID.get())
                    return False
                self._add(piece)
        except ApiError as error:
            logger.error("request %s failed in mid-stream: %s", wire.REQUEST_ID.get(), error.detail)
            if self.media_type == SSE:
                self._add(self._failure(error))
        else:
            self._add(b"", more=False)
        return True

    def _add(self, piece: bytes, more: bool = True) -> None:
        self._behind += len(piece)
        self._backlog.put_nowait(_body(piece, more))

    async def _write(self, send: Send) -> None:
        while message := await self._backlog.get():
            self._behind -= len(message["body"])
            await send(message)


def _body(piece: bytes, more: bool = True) -> Message:
    return {"type": "http.response.body", "body": piece, "more_body": more}
