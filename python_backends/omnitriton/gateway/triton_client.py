"""What the routes ask of Triton."""

import asyncio
import re
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing
from typing import Any, TypeVar

from omnitriton.gateway.client_slots import ClientSlots
from omnitriton.gateway.errors import ApiError, bad, from_triton
from omnitriton.gateway.load_balancer import LoadBalancer
from omnitriton.gateway.metrics import Metrics
from omnitriton.protocol.timing import Timing
from omnitriton.sdk import AsyncClient, AsyncStream, Chunk, OmnitritonError
from omnitriton.sdk.wire import IN_BACKGROUND

OPENAI_MODEL = re.compile(r"(gpt|chatgpt|tts|whisper|dall-e|sora|o\d)(-.*)?")
LOGPROB_BYTES = 100  # about what one token's entry takes as JSON

Chunks = AsyncGenerator[Chunk, None]
Answer = TypeVar("Answer")


class TritonClient:
    """Owns the load balancer and the count of open streams. The gateway's event loop runs it, and the launcher's main
    thread reads `streams` while it drains.
    """

    def __init__(self, urls: Sequence[str], prefix: str, metrics: Metrics, slots: ClientSlots) -> None:
        self.balancer = LoadBalancer(urls, prefix, metrics)
        self._metrics = metrics
        self._slots = slots
        self.streams = 0  # replies that are being made, plus those being written: stopping waits for both

    async def status(self) -> dict[str, Any]:
        """The latest healthy `status`. Only the first request can have to wait for it."""
        if not self.balancer.status and (error := await self.balancer.health_error()):
            raise ApiError(503, error)
        return self.balancer.status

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
        status = await self.status()
        models = await self.models()
        if front not in status["fronts"]:
            raise bad("model", f"{' and '.join(models)} cannot serve {front}, only {', '.join(status['fronts'])}")
        return models[-1] if front in ("image", "video") else models[0]

    async def stream(self, front: str, start: Callable[[AsyncClient], AsyncStream], names: Mapping[str, str]) -> Chunks:
        """A reply's chunks. Until the first, a server that is busy or failing passes the request to the next."""
        timing = Timing(time.monotonic())
        reason = "cancelled"
        begun = False
        held = AsyncExitStack()
        self.streams += 1
        try:
            background = await held.enter_async_context(self._slots.hold())
            ranked = self.balancer.ranked()
            for server in ranked:
                with self.balancer.using(server):
                    IN_BACKGROUND.set(background)
                    call = start(server.client)
                    IN_BACKGROUND.set(False)
                    try:
                        with server.unless_frozen(call.cancel):
                            async for chunk in call:
                                begun = True
                                reason = chunk.finish_reason or reason
                                timing.notice(time.monotonic(), bool(chunk.text), len(chunk.audio) / chunk.sample_rate)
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
            await held.aclose()

    async def ask(self, call: Callable[[AsyncClient], Awaitable[Answer]], names: Mapping[str, str]) -> Answer:
        for server in self.balancer.ranked():
            answer = asyncio.ensure_future(call(server.client))
            try:
                with self.balancer.using(server), server.unless_frozen(answer.cancel):
                    return await answer
            except OmnitritonError as error:
                failure = from_triton(error, names)
                if failure.status_code == 400:
                    break
        raise failure


class ReplyBudget:
    """The bytes that one response may hold before any is sent. A batch's items share one."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0


async def whole(chunks: Chunks, budget: ReplyBudget | None = None) -> Chunk:
    """A reply that outgrows the budget is cancelled, and leaves its part of it to the others."""
    if not budget:
        return Chunk.join([chunk async for chunk in chunks])
    received = []
    async with aclosing(chunks):
        async for chunk in chunks:
            received.append(chunk)
            budget.used += _size(chunk)
            if budget.used > budget.limit:
                budget.used -= sum(map(_size, received))
                problem = f"the reply is too large to send whole: the limit is {budget.limit} bytes (--max-body-mb)"
                raise ApiError(413, f"{problem}. Stream it, or ask for less", code="reply_too_large")
    return Chunk.join(received)


def _size(chunk: Chunk) -> int:
    logprobs = sum(1 + len(token["top_logprobs"]) for token in chunk.logprobs)
    return chunk.audio.nbytes + len(chunk.text.encode()) + sum(map(len, chunk.images)) + LOGPROB_BYTES * logprobs
