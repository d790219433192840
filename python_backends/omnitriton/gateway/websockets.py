"""What the two WebSocket routes share."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import suppress
from typing import Any

from fastapi import WebSocket, WebSocketDisconnect

from omnitriton.gateway.errors import bad
from omnitriton.gateway.serialization import parse_json

FRAMES_A_SECOND = 2000  # 40 times what a microphone sends. All sockets share one event loop
BURST = 0.5  # seconds' worth of frames that are read with no wait


async def frames(socket: WebSocket) -> AsyncIterator[str | bytes]:
    """Until the client leaves. A flood is read at `FRAMES_A_SECOND`, and TCP holds the rest back."""
    clock = asyncio.get_running_loop().time
    due = 0.0  # when the frames so far would have been read at that rate
    while (message := await socket.receive())["type"] != "websocket.disconnect":
        due = max(due, clock()) + 1 / FRAMES_A_SECOND
        if due - clock() > BURST:
            await asyncio.sleep(BURST / 10)
        yield message.get("text") or message.get("bytes") or ""


def as_event(frame: str | bytes) -> dict[str, Any]:
    event = parse_json(frame)
    if not isinstance(event, dict) or not isinstance(event.get("type"), str):
        raise bad("type", "an event is a JSON object with a type")
    return event


async def together(*jobs: Coroutine[Any, Any, None]) -> None:
    """Runs the jobs until one ends, and cancels the rest."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            with suppress(WebSocketDisconnect):
                task.result()
    finally:
        for task in tasks:
            task.cancel()
