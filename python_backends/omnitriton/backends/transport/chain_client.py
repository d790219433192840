"""A front's connection to one chain: a thread that submits, and one for each stage that keeps an envelope there."""

import threading
import time
import uuid
from collections.abc import Callable
from functools import partial

from omnitriton.backends.transport import triton_utils
from omnitriton.backends.transport.envelopes import HEARTBEAT, Assembler, Outbox, pack
from omnitriton.backends.transport.mailbox import Mailbox
from omnitriton.backends.transport.shortcut import Shortcut
from omnitriton.protocol.messages import Abort, Body, Datagram, Envelope, Failed, Message, Open
from omnitriton.protocol.spans import TraceContext
from omnitriton.protocol.topology import FRONT, Chain

HEARTBEAT_TIMEOUT = 10.0  # seconds without a heartbeat, after which a stage is taken to be dead
COOLDOWN = 10.0  # seconds for which a replica that failed gets no stream that another could take

Arrival = tuple[str, str, Body]  # stream, source stage, body


class ChainClient:
    """Owns a front's streams on one replica of a chain, and the threads that carry their envelopes. The front's reply
    thread calls in, one lock guards the state, and `deliver` is called under it from any of these threads.

    It learns the addresses of the stages' mailboxes from its envelopes. A new address is a new process.
    """

    def __init__(self, ensemble: str, chain: Chain, mailbox: Mailbox, deliver: Callable[[list[Arrival]], None]) -> None:
        self._mailbox = mailbox
        self._own_address = {FRONT: mailbox.address}
        self._ensemble = ensemble
        self.stages = chain.stages
        self._deliver = deliver
        self._broken_at = -COOLDOWN
        self._opened_at = -COOLDOWN
        self._lock = threading.RLock()
        self._has_messages = threading.Condition(self._lock)
        self._has_streams = threading.Condition(self._lock)
        self._running = True
        self._heartbeats: dict[str, float]
        self._reset()
        self._threads = [triton_utils.spawn("submit", self._submit)]
        self._threads += [triton_utils.spawn(stage, partial(self._collect, stage)) for stage in chain.stages]

    def load(self) -> tuple[bool, int, float]:
        """The least is the replica to use: one that works, then the emptiest, then the longest unused."""
        return time.monotonic() - self._broken_at < COOLDOWN, len(self._streams), self._opened_at

    def open(self, stream: str, opening: Open, trace: TraceContext | None, background: bool = False) -> None:
        messages = pack(FRONT, self.stages[0], stream, opening, trace, background)
        with self._lock:
            self._break_if_silent()
            if not self._streams:
                self._heartbeats = dict.fromkeys(self.stages, time.monotonic())
                self._confirmed = False
            self._streams.add(stream)
            self._opened_at = time.monotonic()
            if not Shortcut(self._mailbox, self._owner, self._addresses, self.stages[:1]).send(opening, messages):
                self._send(messages)
            self._has_streams.notify_all()

    def send(self, stream: str, body: Body) -> None:
        """To the first stage, if the stream is still open."""
        with self._lock:
            if stream in self._streams:
                self._send(pack(FRONT, self.stages[0], stream, body))

    def arrivals_in(self, datagram: Datagram) -> list[Arrival]:
        """None of another client's."""
        with self._lock:
            return self._arrivals(datagram.messages) if datagram.owner == self._owner else []

    def forget(self, stream: str) -> None:
        with self._lock:
            self._streams.discard(stream)

    def check_heartbeats(self) -> None:
        with self._lock:
            self._break_if_silent()

    def stop(self) -> None:
        with self._lock:
            self._running = False
            self._has_messages.notify()
            self._has_streams.notify_all()
        for thread in self._threads:
            thread.join(2 * HEARTBEAT)

    def _reset(self) -> None:
        """Under a new name. The stages drop what they hold for the old one, once nobody collects it."""
        self._owner = uuid.uuid4().hex
        self._streams: set[str] = set()
        self._heartbeats = {}
        self._addresses: dict[str, str] = {}
        self._confirmed = False  # the addresses, by an envelope, since it last had no streams
        self._outbox = Outbox()
        self._assembler = Assembler()

    def _break_if_silent(self) -> None:
        """Also before a late envelope or a new stream hides the silence, since the stages drop its name soon after."""
        silent = [stage for stage, last in self._heartbeats.items() if time.monotonic() - last > HEARTBEAT_TIMEOUT]
        if self._streams and silent:
            self._break(f"the {silent[-1]} has stopped answering")

    def _break(self, cause: str) -> None:
        self._deliver([(stream, FRONT, Failed(cause)) for stream in self._streams])
        self._broken_at = time.monotonic()
        self._reset()

    def _send(self, messages: list[Message]) -> None:
        self._outbox.put(messages)
        self._has_messages.notify()

    def _submit(self) -> None:
        while True:
            with self._lock:
                self._has_messages.wait_for(lambda: self._outbox or not self._running)
                if not self._running:
                    return
                envelope = Envelope(self._owner, None, self._outbox.take(), addresses=self._own_address)
            self._send_envelope(envelope)

    def _collect(self, stage: str) -> None:
        while True:
            with self._lock:
                self._has_streams.wait_for(lambda: self._streams or not self._running)
                if not self._running:
                    return
                envelope = Envelope(self._owner, stage, addresses=self._own_address)
            self._send_envelope(envelope)

    def _send_envelope(self, envelope: Envelope) -> None:
        try:
            returned = triton_utils.send_envelope(self._ensemble, envelope)
        except triton_utils.BrokenChain as error:
            with self._lock:
                if envelope.owner == self._owner:
                    self._break(str(error))
        else:
            with self._lock:
                self._break_if_silent()
                if envelope.owner == self._owner:
                    self._unpack(returned)

    def _unpack(self, envelope: Envelope) -> None:
        if envelope.wait_at:
            self._heartbeats[envelope.wait_at] = time.monotonic()
        addresses = envelope.addresses or {}
        if self._confirmed and self._streams and addresses != self._addresses:
            reloaded = next(stage for stage in self.stages if addresses[stage] != self._addresses[stage])
            return self._break(f"the {reloaded} was reloaded")
        self._addresses = addresses
        self._confirmed = True
        if arrivals := self._arrivals(envelope.messages):
            self._deliver(arrivals)

    def _arrivals(self, messages: list[Message]) -> list[Arrival]:
        arrivals = []
        for message in messages:
            if message.to in self.stages:  # for an earlier stage, so it has to go round again
                self._send([message])
                continue
            body = self._assembler.add(message)
            if isinstance(body, Abort):
                self._streams.discard(message.stream)
            elif body is not None:
                arrivals.append((message.stream, message.source, body))
        return arrivals
