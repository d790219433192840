"""What the routes ask of Triton."""

import re
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

from omnitriton.client import SAMPLE_RATE, AsyncClient, AsyncStream, Chunk, OmnitritonError
from omnitriton.gateway.errors import ApiError, bad, from_triton
from omnitriton.gateway.fleet import Fleet
from omnitriton.gateway.metrics import Metrics
from omnitriton.timing import Timing

OPENAI_MODEL = re.compile(r"(gpt|chatgpt|tts|whisper|dall-e|sora|o\d)(-.*)?")

Chunks = AsyncGenerator[Chunk, None]
Answer = TypeVar("Answer")


class Tritons:
    def __init__(self, urls: Sequence[str], prefix: str, metrics: Metrics) -> None:
        self.fleet, self._metrics = Fleet(urls, prefix, metrics), metrics
        self.streams = 0  # replies that are being made, plus those being written: stopping waits for both

    async def status(self) -> dict[str, Any]:
        """The latest healthy `status`. Only the first request can have to wait for it."""
        if not self.fleet.status and (error := await self.fleet.trouble()):
            raise ApiError(503, error)
        return self.fleet.status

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
        self.streams += 1
        try:
            for server in (ranked := self.fleet.ranked()):
                with self.fleet.using(server):
                    call = start(server.client)
                    try:
                        async for chunk in call:
                            begun, reason = True, chunk.finish_reason or reason
                            timing.notice(time.monotonic(), bool(chunk.text), len(chunk.audio) / SAMPLE_RATE)
                            yield chunk
                        return
                    except OmnitritonError as error:
                        failure = from_triton(error, names)
                        # Live text cannot be sent twice.
                        if begun or failure.status_code == 400 or front == "speech_live" or server is ranked[-1]:
                            raise failure from None
                    finally:
                        call.cancel()
        except ApiError as error:
            reason = {400: "refused", 429: "busy"}.get(error.status_code, "error")
            raise
        finally:
            self.streams -= 1
            self._metrics.record(front, timing, reason)

    async def ask(self, call: Callable[[AsyncClient], Awaitable[Answer]], names: Mapping[str, str]) -> Answer:
        for server in self.fleet.ranked():
            try:
                with self.fleet.using(server):
                    return await call(server.client)
            except OmnitritonError as error:
                if (failure := from_triton(error, names)).status_code == 400:
                    break
        raise failure


async def whole(chunks: Chunks) -> Chunk:
    return Chunk.join([chunk async for chunk in chunks])
