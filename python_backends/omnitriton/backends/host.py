"""The engine thread of a stage: it owns the streams, and hands their messages to the family's worker."""

import ctypes
import logging
import queue
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import msgspec

from omnitriton.backends.transport import Assembler, pack
from omnitriton.messages import Abort, Body, Failed, Message, Open
from omnitriton.topology import FRONT, neighbours
from omnitriton.worker import Job, Port, Worker

logger = logging.getLogger(__name__)

TIDY_AFTER = 2.0  # seconds with no stream


class _Stream(NamedTuple):
    owner: str
    port: Port
    job: Job


class Host:
    """Other threads only queue tasks. Everything else happens inside `turn`."""

    def __init__(self, stage: str, worker: Worker, post: Callable[[str, list[Message]], None]) -> None:
        self.streams: dict[str, _Stream] = {}
        self.evicted: deque[str] = deque(maxlen=256)  # owners that lost streams or messages by staying away
        self.turn_began: float | None = None  # while the engine thread is at work
        self.step_seconds = 0.0
        self._stage, self._worker, self._post = stage, worker, post
        self._assemblers: dict[str, Assembler] = {}
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._running, self._used = True, False

    def deliver(self, owner: str, messages: list[Message]) -> None:
        self._tasks.put(partial(self._receive, owner, messages))

    def abandon(self, owner: str, lost_messages: bool) -> None:
        self._tasks.put(partial(self._evict, owner, lost_messages))

    def stop(self) -> None:
        self._running = False
        self._tasks.put(lambda: None)

    def run(self) -> None:
        while self._running:
            self.turn_began = time.monotonic()
            if not self.turn():
                self.turn_began = None
                task, self.turn_began = self._wait(), time.monotonic()
                task()

    def _wait(self) -> Callable[[], None]:
        patience = self._worker.patience()
        resting = self._used and not self.streams and patience is None
        try:
            return self._tasks.get(timeout=TIDY_AFTER if resting else patience)
        except queue.Empty:
            return self._tidy if resting else lambda: None

    def _tidy(self) -> None:
        """Batches of changing sizes leave holes in the C heap, which it would otherwise keep."""
        self._used = False
        ctypes.CDLL(None).malloc_trim(0)

    def turn(self) -> bool:
        """Takes in what has arrived and steps the worker once. False if there was nothing to do."""
        arrived = not self._tasks.empty()
        while not self._tasks.empty():  # with the releases that these cause, so that no ended stream is stepped
            self._tasks.get()()
        began = time.monotonic()
        if worked := self._worker.step():
            self.step_seconds += time.monotonic() - began
        return worked or arrived

    def _receive(self, owner: str, messages: list[Message]) -> None:
        assembler = self._assemblers.setdefault(owner, Assembler())
        for message in messages:
            try:
                body = assembler.add(message)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                self._send(owner, message.stream, FRONT, Failed(f"the {self._stage} got a malformed message: {error}"))
            else:
                if body is not None:
                    self._dispatch(owner, message.stream, body)

    def _dispatch(self, owner: str, key: str, body: Body) -> None:
        stream = self.streams.get(key)
        if stream and stream.owner != owner:
            return
        if isinstance(body, Abort):
            self._release(key)
            self._send(owner, key, neighbours(self._stage)[1], body)
        elif isinstance(body, Open):
            if not stream:
                self._open(owner, key, body)
        elif stream and not stream.port.closed:
            with stream.port.guard():
                stream.job.feed(body)

    def _open(self, owner: str, key: str, opening: Open) -> None:
        logger.info("request %s opened", key)
        self._used = True
        port = Port(self._stage, partial(self._send, owner, key), self._tasks.put, partial(self._release, key), key)
        with port.guard():
            self.streams[key] = _Stream(owner, port, self._worker.open(port, opening))

    def _release(self, key: str) -> None:
        """The one place where a stream's state goes, whether it finished, failed or was aborted."""
        if stream := self.streams.pop(key, None):
            logger.info("request %s left", key)
            stream.port.close()
            stream.job.release()

    def _evict(self, owner: str, lost_messages: bool) -> None:
        self._assemblers.pop(owner, None)
        keys = [key for key, stream in self.streams.items() if stream.owner == owner]
        for key in keys:
            self._release(key)
        if keys or lost_messages:
            self.evicted.append(owner)

    def _send(self, owner: str, key: str, to: str, body: Body) -> None:
        self._post(owner, pack(self._stage, to, key, body))
