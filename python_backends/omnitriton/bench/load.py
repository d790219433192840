"""Sends a workload from several processes, in a closed loop or at a rate, and times each request."""

import asyncio
import math
import multiprocessing
import random
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent import futures
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from omnitriton.bench.request import Caller, Message, Request
from omnitriton.bench.target import Target, connect
from omnitriton.bench.workload import Workload
from omnitriton.protocol.timing import Timing
from omnitriton.sdk import OmnitritonError

CLIENTS_A_PROCESS = 32  # with more, the client is the bottleneck
TEXT_CLIENTS_A_PROCESS = 16  # no speech slows their tokens, and gRPC takes about 0.1 ms to hand over each
RATE_A_PROCESS = 25
MOST_PROCESSES = 32
RAMP = 0.5  # seconds over which the clients start

Conversation = list[Request]  # most have one turn


@dataclass
class Measurement(Timing):
    turn: int = 1
    audio_sent: float = 0.0  # seconds of new recording in the request


def run(target: Target, workload: Workload, on_progress: Callable[[int], None] = lambda _: None) -> list[Measurement]:
    """`on_progress` is told how many requests have ended."""
    shares = _shares(workload)
    with _processes(len(shares)) as (pool, shared):
        jobs = [pool.submit(_Process.run, target, workload, starts) for starts in shares]
        while futures.wait(jobs, 0.2).not_done:
            on_progress(shared.ended.value)
        return [measurement for job in jobs for measurement in job.result()]


def run_beside(target: Target, workload: Workload, heavy: Workload) -> tuple[list[Measurement], list[Measurement]]:
    """As `run`, while one more client sends `heavy` again and again. That client's measurements come second."""
    shares = _shares(workload)
    with _processes(len(shares) + 1) as (pool, shared):
        jobs = [pool.submit(_Process.run, target, workload, starts) for starts in shares]
        heavy_job = pool.submit(_Process.repeat, target, heavy)
        try:
            measurements = [measurement for job in jobs for measurement in job.result()]
        finally:
            shared.finished.set()
        return measurements, heavy_job.result()


def _shares(workload: Workload) -> list[list[float]]:
    """For each process, when its clients begin. At a rate, each has one request, and they are a Poisson process."""
    if workload.rate:
        wanted = workload.rate / RATE_A_PROCESS
        starts = list(accumulate(random.expovariate(workload.rate) for _ in range(workload.requests)))
    else:
        wanted = workload.streams / (TEXT_CLIENTS_A_PROCESS if workload.task == "text" else CLIENTS_A_PROCESS)
        starts = [RAMP * index / workload.streams for index in range(workload.streams)]
    count = min(math.ceil(wanted), MOST_PROCESSES)
    return [starts[index::count] for index in range(count)]


@dataclass(frozen=True)
class _Shared:
    ready: Any  # a barrier, passed once every process has made its requests and connected
    ended: Any  # a count of requests
    finished: Any  # an event, which stops a client that repeats


@contextmanager
def _processes(count: int) -> Iterator[tuple[futures.Executor, _Shared]]:
    context = multiprocessing.get_context("spawn")
    shared = _Shared(context.Barrier(count), context.Value("i", 0), context.Event())
    with futures.ProcessPoolExecutor(count, context, _Process.prepare, (shared,)) as pool:
        yield pool, shared


class _Process:
    """One client process, which owns a connection and runs its clients on its main thread's event loop. It makes its
    requests first, so that no clock runs while media are made.
    """

    shared: _Shared

    @classmethod
    def prepare(cls, shared: _Shared) -> None:
        cls.shared = shared

    @classmethod
    def run(cls, target: Target, workload: Workload, starts: list[float]) -> list[Measurement]:
        return asyncio.run(cls._run(target, workload, starts))

    @classmethod
    def repeat(cls, target: Target, workload: Workload) -> list[Measurement]:
        return asyncio.run(cls._repeat(target, workload))

    @classmethod
    async def _run(cls, target: Target, workload: Workload, starts: list[float]) -> list[Measurement]:
        each = 1 if workload.rate else workload.requests
        async with cls._ready(target, workload, each * len(starts)) as (caller, conversations):
            clients = [cls._client(caller, conversations[at :: len(starts)], start) for at, start in enumerate(starts)]
            return [measurement for client in await asyncio.gather(*clients) for measurement in client]

    @classmethod
    async def _repeat(cls, target: Target, workload: Workload) -> list[Measurement]:
        """It stops at a failure. It has the process to itself, so it may make more requests if it runs out."""
        measurements: list[Measurement] = []
        async with cls._ready(target, workload, workload.requests) as (caller, conversations):
            while True:
                conversation = conversations.pop() if conversations else _conversation(workload)
                measurements += await cls._converse(caller, conversation)
                if measurements[-1].error or cls.shared.finished.is_set():
                    return measurements

    @classmethod
    @asynccontextmanager
    async def _ready(
        cls, target: Target, workload: Workload, count: int
    ) -> AsyncIterator[tuple[Caller, list[Conversation]]]:
        async with AsyncExitStack() as stack:
            try:
                conversations = [_conversation(workload) for _ in range(count)]
                caller = await stack.enter_async_context(connect(target))
            finally:
                cls.shared.ready.wait()
            yield caller, conversations

    @classmethod
    async def _client(cls, caller: Caller, conversations: list[Conversation], start: float) -> list[Measurement]:
        await asyncio.sleep(start)
        measurements = []
        for conversation in conversations:
            measurements += await cls._converse(caller, conversation)
        return measurements

    @classmethod
    async def _converse(cls, caller: Caller, conversation: Conversation) -> list[Measurement]:
        """A turn that fails ends the conversation."""
        measurements = []
        history: list[Message] = []
        for turn, request in enumerate(conversation, 1):
            if len(conversation) > 1:
                request = replace(request, history=history)
            measurement, reply = await _timed(caller, request, turn)
            measurements.append(measurement)
            with cls.shared.ended.get_lock():
                cls.shared.ended.value += 1
            if measurement.error or turn == len(conversation):
                break
            history = [*request.messages, {"role": "assistant", "content": reply}]
        return measurements


def _conversation(workload: Workload) -> Conversation:
    rng = random.Random()
    return [workload.request(rng) for _ in range(workload.turns)]


async def _timed(caller: Caller, request: Request, turn: int) -> tuple[Measurement, str]:
    """The reply's text comes second. The time includes serialising the request."""
    texts = []
    measurement = Measurement(time.monotonic(), turn=turn, audio_sent=request.audio_seconds)
    try:
        async for arrival in caller(request):
            measurement.notice(time.monotonic(), bool(arrival.text), arrival.audio)
            measurement.tokens = arrival.tokens or measurement.tokens
            texts.append(arrival.text)
    except OmnitritonError as error:
        measurement.error = str(error)
    return measurement, "".join(texts)
