"""Keeps requests in the first stage, with their files still encoded, while the dit stage holds enough of them."""

from collections.abc import Callable
from functools import partial

from omnitriton.protocol.messages import Body, Consumed
from omnitriton.stages.worker import Job, Port, Task


class Window:
    """Owns a queue of jobs, of which only the first `size` have started. The engine thread runs it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._jobs: list[HeldJob] = []

    @property
    def waiting(self) -> int:
        return max(len(self._jobs) - self._size, 0)

    def add(self, job: "HeldJob") -> None:
        self._jobs.append(job)
        if len(self._jobs) <= self._size:
            job.start()

    def remove(self, job: "HeldJob") -> None:
        if self.waiting and job in self._jobs[: self._size]:
            self._jobs[self._size].start()
        self._jobs.remove(job)


class HeldJob(Job):
    """It has its place in the window until the next stage answers with `Consumed`, or the stream ends."""

    def __init__(self, window: Window, port: Port, start: Callable[["HeldJob"], None]) -> None:
        """`start` must set `finish` before it sends the request on."""
        self.finish: Task | None = None
        self.start = partial(port.run, partial(start, self))
        self._window = window
        window.add(self)

    def feed(self, body: Body) -> None:
        if isinstance(body, Consumed) and self.finish:
            self.finish()

    def release(self) -> None:
        self._window.remove(self)
        del self.start  # a cycle, which would keep the request's files until the collector came by
