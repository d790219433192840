"""Coroutines on a stage's engine thread, so that a request that waits for several things reads from top to bottom.

asyncio's loop would need the thread to itself, and the engine's steps run there.
"""

import types
from collections import deque
from collections.abc import Coroutine, Generator, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from omnitriton.stages.worker import Job, Port

T = TypeVar("T")


@types.coroutine
def wait(future: Future[T]) -> Generator[Future[T], None, T]:
    """Its result. If the stream ends first, the future is cancelled."""
    try:
        if not future.done():
            yield future
    finally:
        future.cancel()
    return future.result()


def resolve(future: Future[T], result: T | BaseException) -> None:
    """Unless it has been cancelled."""
    with suppress(InvalidStateError):
        if isinstance(result, BaseException):
            future.set_exception(result)
        else:
            future.set_result(result)


class TaskGroup(Job):
    """One stream's coroutines. An error in any fails the stream, and all are closed when it ends."""

    def __init__(self, port: Port) -> None:
        self.port = port
        self._tasks: dict[Coroutine[Any, None, Any], Future[Any]] = {}

    def spawn(self, coroutine: Coroutine[Any, None, T]) -> Future[T]:
        """It runs at once, up to its first wait."""
        result: Future[T] = Future()
        self._tasks[coroutine] = result
        with self.port.guard():
            self._resume(coroutine)
        return result

    def release(self) -> None:
        while self._tasks:
            self._tasks.popitem()[0].close()

    def _resume(self, coroutine: Coroutine[Any, None, Any]) -> None:
        try:
            awaited = coroutine.send(None)
        except StopIteration as end:
            resolve(self._tasks.pop(coroutine), end.value)
        else:
            awaited.add_done_callback(lambda _: self.port.defer(partial(self._resume, coroutine)))


class Budget:
    """An amount that streams hold parts of, granted in order. One that asks for more than all of it goes alone."""

    def __init__(self, total: int) -> None:
        self.used = 0
        self._total = total
        self._waiting: deque[tuple[int, Future[None]]] = deque()

    @property
    def left(self) -> int:
        return self._total - self.used

    @contextmanager
    def reserve(self, amount: int) -> Iterator[Future[None]]:
        """Gives a future to wait for. The amount is held until the block is left."""
        claim: tuple[int, Future[None]] = amount, Future()
        self._waiting.append(claim)
        self._grant()
        try:
            yield claim[1]
        finally:
            if claim in self._waiting:
                self._waiting.remove(claim)
            else:
                self.used -= amount
            self._grant()

    def _grant(self) -> None:
        while self._waiting and (not self.used or self.used + self._waiting[0][0] <= self._total):
            amount, granted = self._waiting.popleft()
            self.used += amount
            resolve(granted, None)
