"""Sends a workload from several processes, in a closed loop or at a rate, and times each request."""

import asyncio
import multiprocessing
import random
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import AsyncExitStack
from itertools import accumulate
from typing import Any

from omnitriton.bench.callers import Caller, Target, connect
from omnitriton.bench.workload import Workload
from omnitriton.client import OmnitritonError
from omnitriton.timing import Timing

CLIENTS_A_PROCESS, RATE_A_PROCESS = 32, 25  # with more, the client is the bottleneck
RAMP = 0.5  # seconds over which the clients start


def run(target: Target, workload: Workload, on_progress: Callable[[int], None] = lambda _: None) -> list[Timing]:
    """`on_progress` is told how many requests have ended."""
    wanted = -(-workload.rate // RATE_A_PROCESS) if workload.rate else -(-workload.streams // CLIENTS_A_PROCESS)
    context, parts = multiprocessing.get_context("spawn"), min(int(wanted), 32)
    ended, together, starts = context.Value("i", 0), context.Barrier(parts), _starts(workload)
    with futures.ProcessPoolExecutor(parts, context, _Process.prepare, (ended, together)) as pool:
        jobs = [pool.submit(_Process.run, target, workload, starts[part::parts]) for part in range(parts)]
        while futures.wait(jobs, 0.2).not_done:
            on_progress(ended.value)
        return [timing for job in jobs for timing in job.result()]


def _starts(workload: Workload) -> list[float]:
    """When each client begins. At a rate, each has one request, and they come as a Poisson process."""
    if workload.rate:
        return list(accumulate(random.expovariate(workload.rate) for _ in range(workload.requests)))
    return [RAMP * index / workload.streams for index in range(workload.streams)]


class _Process:
    """What each client process does."""

    ended: Any
    together: Any

    @classmethod
    def prepare(cls, ended: Any, together: Any) -> None:
        cls.ended, cls.together = ended, together

    @classmethod
    def run(cls, target: Target, workload: Workload, starts: list[float]) -> list[Timing]:
        async def everyone() -> list[list[Timing]]:
            async with AsyncExitStack() as stack:
                try:
                    caller = await stack.enter_async_context(connect(target))
                finally:
                    cls.together.wait()
                return await asyncio.gather(*(cls._client(caller, workload, start) for start in starts))

        return [timing for timings in asyncio.run(everyone()) for timing in timings]

    @classmethod
    async def _client(cls, caller: Caller, workload: Workload, start: float) -> list[Timing]:
        timings, draw = [], random.Random()
        await asyncio.sleep(start)
        for _ in range(1 if workload.rate else workload.requests):
            timings.append(await _timed(caller, workload, draw))
            with cls.ended.get_lock():
                cls.ended.value += 1
        return timings


async def _timed(caller: Caller, workload: Workload, draw: random.Random) -> Timing:
    arrivals, timing = caller(workload.task, workload.prompt(draw), workload.parameters(draw)), Timing(time.monotonic())
    try:
        async for arrival in arrivals:
            timing.notice(time.monotonic(), arrival.text, arrival.audio)
            timing.tokens = arrival.tokens or timing.tokens
    except OmnitritonError as error:
        timing.error = str(error)
    return timing
