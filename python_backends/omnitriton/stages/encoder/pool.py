"""Threads that decode, resize and tokenise."""

import os
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

from omnitriton.stages.side_threads import SideThreads
from omnitriton.stages.tasks import resolve

T = TypeVar("T")
Slices = Generator[None, None, T]  # work that yields wherever it can stop for a while

MOST_THREADS = 8
TURN = 0.02  # seconds


class DecodePool:
    """Long work takes turns, so that a short file is soon served however many long ones there are."""

    def __init__(self) -> None:
        self._threads = SideThreads("decode", min(MOST_THREADS, max(2, len(os.sched_getaffinity(0)))))

    def call(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._threads.submit(function, *arguments)

    def run(self, work: Slices[T], small: bool = False) -> Future[T]:
        """Cancelling the future stops it after its turn. `small` work takes its first turn on the caller's thread."""
        result: Future[T] = Future()
        if small:
            self._take_turn(work, result)
        else:
            self._threads.submit(self._take_turn, work, result)
        return result

    def _take_turn(self, work: Slices[T], result: Future[T]) -> None:
        if result.cancelled():
            return work.close()
        deadline = time.monotonic() + TURN
        try:
            while time.monotonic() < deadline:
                next(work)
        except StopIteration as end:
            resolve(result, end.value)
        except Exception as error:
            resolve(result, error)
        else:
            self._threads.submit(self._take_turn, work, result)
