"""Bounds the streams that one client has in Triton at once. Its others wait here, where they delay nobody else."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from omnitriton.gateway.errors import ApiError

MOST_WAITING = 1024  # for each client

CLIENT = ContextVar("client", default="")  # the address that the request came from


@dataclass
class _Client:
    slots: asyncio.Semaphore
    streams: int = 0  # running or waiting


class ClientSlots:
    """The gateway's event loop runs it. It forgets a client with its last stream."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._clients: dict[str, _Client] = {}

    @asynccontextmanager
    async def hold(self) -> AsyncIterator[None]:
        if not self._limit:
            yield
            return
        address = CLIENT.get()
        client = self._clients.setdefault(address, _Client(asyncio.Semaphore(self._limit)))
        if client.streams >= self._limit + MOST_WAITING:
            raise ApiError(429, f"your address has {MOST_WAITING} streams waiting (--max-streams-per-client)")
        client.streams += 1
        try:
            async with client.slots:
                yield
        finally:
            client.streams -= 1
            if not client.streams:
                del self._clients[address]
