"""The Triton servers behind the gateway. They hold the same models, and a request goes to the least loaded."""

import asyncio
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from omnitriton.bench.load import Timing
from omnitriton.client import SAMPLE_RATE, AsyncClient, AsyncStream, Chunk, OmnitritonError
from omnitriton.gateway.errors import ApiError, bad, from_triton
from omnitriton.gateway.metrics import Metrics

POLL_EVERY, PATIENCE = 1.0, 5.0  # seconds
OPENAI_MODEL = re.compile(r"(gpt|chatgpt|tts|whisper|dall-e|sora|o\d)(-.*)?")

Chunks = AsyncGenerator[Chunk, None]
Answer = TypeVar("Answer")


@dataclass(eq=False)
class _Server:
    url: str
    client: AsyncClient
    error: str | None = "it has not answered yet"
    streams: int = 0
    chosen: float = 0.0  # when last, so that equally loaded servers take turns


class Tritons:
    def __init__(self, urls: Sequence[str], prefix: str, metrics: Metrics) -> None:
        self._urls, self._prefix, self._metrics = urls, prefix, metrics
        self._servers: list[_Server] = []
        self._status: dict[str, Any] = {}

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        self._servers = [_Server(url, AsyncClient(url, prefix=self._prefix)) for url in self._urls]
        watchers = [asyncio.create_task(self._watch(server)) for server in self._servers]
        try:
            yield
        finally:
            for watcher in watchers:
                watcher.cancel()
            await asyncio.gather(*(server.client.close() for server in self._servers))

    async def trouble(self) -> str | None:
        """Asks afresh, and gives None as soon as one server is healthy."""
        for probe in asyncio.as_completed([self._probe(server) for server in self._servers]):
            if not (error := await probe):
                break
        return error

    async def status(self) -> dict[str, Any]:
        """The latest healthy `status`. Only the first request can have to wait for it."""
        if not self._status and (error := await self.trouble()):
            raise ApiError(503, error)
        return self._status

    async def models(self) -> list[str]:
        status = await self.status()
        return list(dict.fromkeys(each["model"] for each in (status, status.get("drawing")) if each))

    async def check_name(self, asked: str | None) -> None:
        """OpenAI's names, and none at all, mean whichever model is loaded."""
        models = await self.models()
        known = [*models, *(name.rstrip("/").rpartition("/")[2] for name in models)]
        if asked and asked not in known and not OPENAI_MODEL.fullmatch(asked):
            problem = f"there is no model {asked[:80]!r}; this server has {' and '.join(models)}"
            raise ApiError(404, problem, "model", "model_not_found")

    async def serving(self, front: str, asked: str | None) -> str:
        """The name of the loaded model that has `front`."""
        await self.check_name(asked)
        status, models = await self.status(), await self.models()
        if front not in status["fronts"]:
            raise bad("model", f"{' and '.join(models)} cannot serve {front}, only {', '.join(status['fronts'])}")
        return models[-1] if front in ("image", "video") else models[0]

    async def stream(self, front: str, start: Callable[[AsyncClient], AsyncStream], names: Mapping[str, str]) -> Chunks:
        """A reply's chunks. Until the first, a server that is busy or failing passes the request to the next."""
        timing, reason, begun = Timing(time.monotonic()), "cancelled", False
        try:
            for server in (ranked := self._ranked()):
                call = start(server.client)
                self._count(server, 1)
                try:
                    async for chunk in call:
                        begun, reason = True, chunk.finish_reason or reason
                        _time(timing, chunk)
                        yield chunk
                    return
                except OmnitritonError as error:
                    failure = from_triton(error, names)
                    # Live text cannot be sent twice.
                    if begun or failure.status_code == 400 or front == "speech_live" or server is ranked[-1]:
                        reason = {400: "refused", 429: "busy"}.get(failure.status_code, "error")
                        raise failure from None
                finally:
                    call.cancel()
                    self._count(server, -1)
        finally:
            self._metrics.record(front, timing, reason)

    async def ask(self, call: Callable[[AsyncClient], Awaitable[Answer]], names: Mapping[str, str]) -> Answer:
        try:
            return await call(self._ranked()[0].client)
        except OmnitritonError as error:
            raise from_triton(error, names) from None

    def _ranked(self) -> list[_Server]:
        """An unhealthy server comes last, and is still tried: it may be back since it was last asked."""
        return sorted(self._servers, key=lambda server: (bool(server.error), server.streams, server.chosen))

    def _count(self, server: _Server, change: int) -> None:
        server.streams += change
        server.chosen = time.monotonic() if change > 0 else server.chosen
        self._metrics.open.labels(server.url).set(server.streams)

    async def _watch(self, server: _Server) -> None:
        while True:
            await self._probe(server)
            await asyncio.sleep(POLL_EVERY)

    async def _probe(self, server: _Server) -> str | None:
        try:
            status = await asyncio.wait_for(server.client.status(), PATIENCE)
        except (OmnitritonError, asyncio.TimeoutError) as error:
            status = {"healthy": False, "error": str(error) or f"{server.url} did not answer in {PATIENCE:g} s"}
        server.error = None if status["healthy"] else status["error"]
        self._status = status if status["healthy"] else self._status
        self._metrics.up.labels(server.url).set(status["healthy"])
        return server.error


def _time(timing: Timing, chunk: Chunk) -> None:
    timing.seconds = time.monotonic() - timing.start
    if chunk.text and timing.first_text is None:
        timing.first_text = timing.seconds
    if len(chunk.audio):
        timing.hear(timing.seconds, len(chunk.audio) / SAMPLE_RATE)


async def whole(chunks: Chunks) -> Chunk:
    return Chunk.join([chunk async for chunk in chunks])
