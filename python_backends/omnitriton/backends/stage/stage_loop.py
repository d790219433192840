"""The engine thread of a stage: it owns the streams, and hands their messages to the family's worker."""

import ctypes
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import msgspec

from omnitriton.backends.stage.stream_span import StreamSpan
from omnitriton.backends.transport.envelopes import HEARTBEAT, Assembler, pack
from omnitriton.backends.transport.mailbox import Mailbox
from omnitriton.backends.transport.shortcut import Shortcut
from omnitriton.protocol.messages import Abort, Body, Datagram, Failed, Message, Open, asked_rate
from omnitriton.protocol.parameters import SampleRate
from omnitriton.protocol.spans import NO_TRACER, Tracer
from omnitriton.protocol.topology import FRONT, neighbours
from omnitriton.stages.worker import Job, Port, Worker

logger = logging.getLogger(__name__)

TRIM_AFTER = 2.0  # seconds with no stream


class _Stream(NamedTuple):
    owner: str
    port: Port
    job: Job
    span: StreamSpan | None


class _Route(NamedTuple):
    """From an owner's latest opening that came as a datagram."""

    addresses: dict[str, str]
    time: float


NO_ROUTE = _Route({}, -math.inf)


class StageLoop:
    """Owns a stage's streams and their jobs. The engine thread runs it, and other threads only queue tasks."""

    def __init__(
        self,
        stage: str,
        worker: Worker,
        emit: Callable[[str, list[Message]], None],
        tracer: Tracer = NO_TRACER,
        role: str = "",
    ) -> None:
        """`role` is its mailbox's."""
        self.streams: dict[str, _Stream] = {}
        self.evicted: deque[str] = deque(maxlen=256)  # owners that lost streams or messages by staying away
        self.step_began: float | None = None  # while the engine thread is at work
        self.step_seconds = 0.0
        self.mailbox = Mailbox(self._receive_datagram, role)
        self._stage = stage
        self._worker = worker
        self._emit = emit
        self._tracer = tracer
        self._assemblers: dict[str, Assembler] = {}
        self._routes: dict[str, _Route] = {}  # by owner
        self._running = True
        self._used = False

    def deliver(self, owner: str, messages: list[Message]) -> None:
        self.mailbox.put(partial(self._receive, owner, messages))

    def abandon(self, owner: str, lost_messages: bool) -> None:
        self.mailbox.put(partial(self._evict, owner, lost_messages, time.monotonic()))

    def stop(self) -> None:
        self._running = False
        self.mailbox.put(lambda: None)

    def run(self) -> None:
        while self._running:
            self.step_began = time.monotonic()
            if not self.turn():
                self.step_began = None
                task = self._wait()
                self.step_began = time.monotonic()
                task()

    def _wait(self) -> Callable[[], object]:
        timeout = self._worker.patience()
        idle = self._used and not self.streams and timeout is None
        began = time.monotonic()
        if task := self.mailbox.take(TRIM_AFTER if idle else timeout):
            return task
        return self._trim_heap if idle and time.monotonic() - began >= TRIM_AFTER else lambda: None

    def _trim_heap(self) -> None:
        """Batches of changing sizes leave holes in the C heap, which it would otherwise keep."""
        self._used = False
        ctypes.CDLL(None).malloc_trim(0)

    def turn(self) -> bool:
        """Takes in what has arrived and steps the worker once. False if there was nothing to do."""
        arrived = False
        while task := self.mailbox.take():  # with the releases that these cause, so that no ended stream is stepped
            arrived = True
            task()
        began = time.monotonic()
        worked = self._worker.step()
        if worked:
            self.step_seconds += time.monotonic() - began
        return worked or arrived

    def _receive_datagram(self, datagram: Datagram) -> None:
        if datagram.addresses:
            self._routes[datagram.owner] = _Route(datagram.addresses, time.monotonic())
        self._receive(datagram.owner, datagram.messages)

    def _receive(self, owner: str, messages: list[Message]) -> None:
        assembler = self._assemblers.setdefault(owner, Assembler())
        for message in messages:
            try:
                body = assembler.add(message)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                self._send(owner, message.stream, FRONT, Failed(f"the {self._stage} got a malformed message: {error}"))
            else:
                if body is not None:
                    self._dispatch(owner, message, body)

    def _dispatch(self, owner: str, message: Message, body: Body) -> None:
        key = message.stream
        stream = self.streams.get(key)
        if stream and stream.owner != owner:
            return
        if isinstance(body, Abort):
            self._release(key)
            self._send(owner, key, neighbours(self._stage)[1], body)
        elif isinstance(body, Open):
            if not stream:
                self._open(owner, key, body, message)
        elif stream and not stream.port.closed:
            with stream.port.guard():
                stream.job.feed(body)

    def _open(self, owner: str, key: str, opening: Open, message: Message) -> None:
        trace = message.trace
        background = message.background
        rate = message.sample_rate or asked_rate(opening)
        logger.info("request %s opened", key)
        self._used = True
        span = StreamSpan(self._tracer, self._stage, trace) if trace else None
        addresses = self._routes.get(owner, NO_ROUTE).addresses
        shortcut = Shortcut(self.mailbox, owner, addresses, (neighbours(self._stage)[1], FRONT))
        send = partial(self._send, owner, key, span=span, shortcut=shortcut, background=background, sample_rate=rate)
        port = Port(self._stage, send, self.mailbox.put, partial(self._release, key), key, background, rate)
        with port.guard():
            self.streams[key] = _Stream(owner, port, self._worker.open(port, opening), span)

    def _release(self, key: str) -> None:
        """The one place where a stream's state goes, whether it finished, failed or was aborted."""
        if stream := self.streams.pop(key, None):
            logger.info("request %s left", key)
            stream.port.close()
            if stream.span:
                stream.span.end("cancelled")
            stream.job.release()

    def _evict(self, owner: str, lost_messages: bool, given_up: float) -> None:
        """Unless the owner has just come back, with a datagram that is ahead of its envelopes."""
        if not lost_messages and self._routes.get(owner, NO_ROUTE).time > given_up - HEARTBEAT:
            return
        self._assemblers.pop(owner, None)
        self._routes.pop(owner, None)
        keys = [key for key, stream in self.streams.items() if stream.owner == owner]
        for key in keys:
            self._release(key)
        if keys or lost_messages:
            self.evicted.append(owner)

    def _send(
        self,
        owner: str,
        key: str,
        to: str,
        body: Body,
        span: StreamSpan | None = None,
        shortcut: Shortcut | None = None,
        background: bool = False,
        sample_rate: SampleRate | None = None,
    ) -> None:
        trace = span.parent if span and isinstance(body, Open) else None
        if span:
            span.notice(body)
        messages = pack(self._stage, to, key, body, trace, background, sample_rate)
        if not (shortcut and shortcut.send(body, messages)):
            self._emit(owner, messages)
