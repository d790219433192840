"""How a family's code meets a stage: a `Worker` makes a `Job` for each stream, and answers through its `Port`."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Body, Close, Consumed, Done, Failed, Open, Reason
from omnitriton.protocol.topology import FRONT, SAMPLE_RATE, neighbours
from omnitriton.stages import faults

logger = logging.getLogger(__name__)

Task = Callable[[], None]


class Port:
    """One stream's way out of a stage. Any thread may use it. Once it is closed, whatever is sent is dropped."""

    def __init__(
        self,
        stage: str,
        send: Callable[[str, Body], None],
        schedule: Callable[[Task], None],
        release: Task,
        stream: str = "",
        background: bool = False,
        sample_rate: int = SAMPLE_RATE,
    ) -> None:
        """`schedule` queues a task for the engine thread."""
        self.stream = stream
        self.background = background  # its client has many other streams, so those of other clients go first
        self.sample_rate = sample_rate  # of the speech that its caller wants
        self.closed = False
        self._stage = stage
        self._send = send
        self._schedule = schedule
        self._release = release
        self._previous, self._next = neighbours(stage)
        self._forwarded = False
        self._lock = threading.RLock()

    def defer(self, task: Task) -> None:
        """Runs `task` on the engine thread, if the stream is still open by then."""
        self._schedule(partial(self.run, task))

    def run(self, task: Task) -> None:
        """Runs `task` under `guard`, unless the stream has ended."""
        if not self.closed:
            with self.guard():
                task()

    def reply(self, body: Body) -> None:
        self._put(FRONT, body)

    def forward(self, body: Body) -> None:
        self._forwarded = True
        self._put(self._next, body)

    def acknowledge(self, wanted: int = 0) -> None:
        self._put(self._previous, Consumed(wanted))

    def finish(self, reason: Reason = "stop", usage: tuple[int, int] | None = None) -> None:
        if self._forwarded:
            self._put(self._next, Close())
        self._end(Done(reason, not self._forwarded, usage))

    @contextmanager
    def guard(self) -> Iterator[None]:
        """An error inside fails this stream and no other, unless it has left the GPU unusable."""
        try:
            yield
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        if isinstance(error, RequestError):
            return self._end(Failed(str(error), callers_fault=True))
        faults.record_if_sticky(error)
        if not self.closed:
            logger.error("request %s failed in the %s", self.stream, self._stage, exc_info=error)
        self._end(Failed(f"the {self._stage} failed: {type(error).__name__}: {error}"))

    def close(self) -> None:
        with self._lock:
            self.closed = True

    def _put(self, to: str, body: Body) -> None:
        with self._lock:
            if not self.closed:
                self._send(to, body)

    def _end(self, body: Body) -> None:
        with self._lock:
            if not self.closed:
                self._send(FRONT, body)
                self.closed = True
                self._schedule(self._release)


class Job:
    """A stream's state in one stage."""

    def feed(self, body: Body) -> None:
        """Takes a chunk, a `Close` or a `Consumed`."""

    def release(self) -> None:
        """Called once, before the next step, however the stream ended."""


class Worker:
    """All calls but `counters` come from the stage's engine thread. An error in `step` stops the stage."""

    def open(self, port: Port, opening: Open) -> Job:
        raise self.refusal()

    def refusal(self) -> RequestError:
        return RequestError("in", "this stage does not take that kind of stream")

    def step(self) -> bool:
        """Does a short piece of work. False if there is none until a message arrives."""
        return False

    def patience(self) -> float | None:
        """After a step with no work: seconds until the next one is due even if no message arrives."""
        return None

    def counters(self) -> dict[str, int]:
        return {}
