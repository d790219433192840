"""Closed-loop load: each client sends its next request when its last has ended."""

import asyncio
import multiprocessing
import random
import string
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from typing import Any, Literal

from omnitriton.client import SAMPLE_RATE, AsyncClient, AsyncStream, OmnitritonError

CLIENTS_A_PROCESS = 32  # with more, the client is the bottleneck
RAMP = 0.5  # seconds over which the clients start
SUBJECTS = [
    "the river",
    "a small town",
    "an old clock",
    "the night train",
    "a winter garden",
    "the harbour",
    "a paper map",
]
EVENTS = ["changes with the seasons", "keeps its secrets", "wakes before dawn", "outlasts its makers", "draws a crowd"]

Task = Literal["chat", "text", "speech"]


@dataclass(frozen=True)
class Workload:
    """Lengths that are given are forced, which random weights need. No two requests share a prompt."""

    task: Task = "chat"
    streams: int = 1
    requests: int = 4  # for each stream
    words: int | None = None  # random three-letter words, in place of a sentence
    tokens: int | None = None
    frames: int | None = None

    def send(self, client: AsyncClient, draw: random.Random) -> AsyncStream:
        options: dict[str, Any] = {"seed": draw.getrandbits(31)}
        if self.frames and self.task != "text":
            options["talker"] = {"min_tokens": self.frames, "max_tokens": self.frames}
        if self.task == "speech":
            return client.speak(self._prompt(draw), **options)
        # Sampled, since greedy random weights would steer every stream onto the same tokens and experts.
        options |= {"max_tokens": self.tokens or 64, "ignore_eos": bool(self.tokens), "temperature": 0.7}
        modalities = ["text"] if self.task == "text" else ["text", "audio"]
        return client.chat(self._prompt(draw), modalities=modalities, **options)

    def _prompt(self, draw: random.Random) -> str:
        if self.words:
            return "".join(" " + "".join(draw.choices(string.ascii_lowercase, k=3)) for _ in range(self.words))
        return (
            f"Story {draw.randrange(1000)} tells how {draw.choice(SUBJECTS)} {draw.choice(EVENTS)}, and why it matters."
        )


@dataclass
class Timing:
    """One request. `start` is on the monotonic clock, which processes share; the other times count from it."""

    start: float
    seconds: float = 0.0
    first_text: float | None = None
    first_audio: float | None = None
    half_second: float | None = None  # when the client first held 0.5 s of audio
    audio: float = 0.0
    gap: bool = False  # a player that started on the first chunk ran dry
    tokens: tuple[int, int] = (0, 0)
    error: str | None = None

    def hear(self, now: float, seconds: float) -> None:
        if self.first_audio is None:
            self.first_audio = now
        self.gap |= now - self.first_audio > self.audio
        self.audio += seconds
        if self.half_second is None and self.audio >= 0.5:
            self.half_second = now


def run(url: str, prefix: str, workload: Workload, on_progress: Callable[[int], None] = lambda _: None) -> list[Timing]:
    """`on_progress` is told how many requests have ended."""
    context, parts = multiprocessing.get_context("spawn"), -(-workload.streams // CLIENTS_A_PROCESS)
    ended, together = context.Value("i", 0), context.Barrier(parts)
    with futures.ProcessPoolExecutor(parts, context, _Process.prepare, (ended, together)) as pool:
        jobs = [pool.submit(_Process.run, url, prefix, workload, part, parts) for part in range(parts)]
        while futures.wait(jobs, 0.2).not_done:
            on_progress(ended.value)
        return [timing for job in jobs for timing in job.result()]


class _Process:
    """What each client process does."""

    ended: Any
    together: Any

    @classmethod
    def prepare(cls, ended: Any, together: Any) -> None:
        cls.ended, cls.together = ended, together

    @classmethod
    def run(cls, url: str, prefix: str, workload: Workload, part: int, parts: int) -> list[Timing]:
        async def everyone() -> list[list[Timing]]:
            async with AsyncClient(url, prefix=prefix) as client:
                try:
                    await client.status()  # connects
                finally:
                    cls.together.wait()
                return await asyncio.gather(
                    *(cls._client(client, workload, at) for at in range(part, workload.streams, parts))
                )

        return [timing for timings in asyncio.run(everyone()) for timing in timings]

    @classmethod
    async def _client(cls, client: AsyncClient, workload: Workload, index: int) -> list[Timing]:
        await asyncio.sleep(RAMP * index / workload.streams)
        timings, draw = [], random.Random()
        for _ in range(workload.requests):
            timings.append(await _timed(Timing(time.monotonic()), workload.send(client, draw)))
            with cls.ended.get_lock():
                cls.ended.value += 1
        return timings


async def _timed(timing: Timing, stream: AsyncStream) -> Timing:
    try:
        async for chunk in stream:
            timing.seconds = time.monotonic() - timing.start
            if chunk.text and timing.first_text is None:
                timing.first_text = timing.seconds
            if len(chunk.audio):
                timing.hear(timing.seconds, len(chunk.audio) / SAMPLE_RATE)
            timing.tokens = chunk.num_input_tokens, chunk.num_output_tokens
    except OmnitritonError as error:
        timing.error = str(error)
    return timing
