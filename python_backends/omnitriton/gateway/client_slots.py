"""Counts each client's streams. Past a few they run in the background, and past the limit they wait here."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from omnitriton.gateway.errors import ApiError

FOREGROUND = 2  # streams for each client
MOST_WAITING = 1024

CLIENT = ContextVar("client", default="")  # the address that the request came from


@dataclass
class _Client:
    slots: asyncio.Semaphore
    streams: int = 0  # running or waiting
    running: int = 0


class ClientSlots:
    """The gateway's event loop runs it. It forgets a client with its last stream."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit or sys.maxsize
        self._clients: dict[str, _Client] = {}

    @asynccontextmanager
    async def hold(self) -> AsyncIterator[bool]:
        """Gives whether the stream belongs in the background."""
        address = CLIENT.get()
        client = self._clients.setdefault(address, _Client(asyncio.Semaphore(self._limit)))
        if client.streams >= self._limit + MOST_WAITING:
            raise ApiError(429, f"your address has {MOST_WAITING} streams waiting (--max-streams-per-client)")
        client.streams += 1
        try:
            async with client.slots:
                client.running += 1
                try:
                    yield client.running > FOREGROUND
                finally:
                    client.running -= 1
        finally:
            client.streams -= 1
            if not client.streams:
                del self._clients[address]
