"""Where a front's reply thread and a stage's engine thread wait: for their process's tasks, and for datagrams."""

import os
import re
import select
import socket
import struct
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from omnitriton.protocol.messages import Datagram, decode_datagram, encode

LARGEST_DATAGRAM = 1 << 16
CREDENTIALS = struct.Struct("iII")  # a sender's process, user and group
CLOSE = b"close"
SOCKETS = Path("/proc/net/unix")  # where the NUL that starts a name is written as @

Task = Callable[[], object]


class Mailbox:
    """Owns a queue of tasks and a Unix socket that has no file. Any thread may put and send, and one thread takes.

    A datagram that was sent before a task was put is taken before that task. So whatever follows it by way of an
    envelope cannot overtake it.

    Its address is never used again. Mailboxes of one `role` stand in for each other: see `close_predecessors`.
    """

    def __init__(self, on_datagram: Callable[[Datagram], None], role: str = "") -> None:
        self._prefix = f"omnitriton-{uuid.uuid5(uuid.NAMESPACE_OID, role).hex}-"
        self.address = f"\0{self._prefix}{uuid.uuid4().hex}"
        self._on_datagram = on_datagram
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._socket.bind(self.address)
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._poller.register(self._bell, select.POLLIN)
        weakref.finalize(self, os.close, self._bell).atexit = False
        self._put: deque[Task] = deque()
        self._ordered: deque[Task] = deque()
        self._asleep = False

    def put(self, task: Task) -> None:
        self._put.append(task)
        if self._asleep:
            self._asleep = False
            os.eventfd_write(self._bell, 1)

    def send(self, datagram: Datagram, address: str) -> bool:
        """It never waits. False if the datagram is too large, or the other mailbox is full or gone."""
        data = encode(datagram)
        return len(data) <= LARGEST_DATAGRAM and self._send(data, address)

    def close_predecessors(self) -> None:
        """Makes the other mailboxes of its role refuse datagrams, so that their senders use envelopes."""
        for name in re.findall(f"@({self._prefix}\\w+)", SOCKETS.read_text(errors="replace")):
            if f"\0{name}" != self.address:
                self._send(CLOSE, f"\0{name}")

    def take(self, timeout: float | None = 0) -> Task | None:
        """None if nothing has come in that many seconds, and now and then sooner."""
        if not self._ordered:
            self._wait(timeout)
            count = len(self._put)
            self._ordered += [partial(self._on_datagram, datagram) for datagram in self._receive()]
            self._ordered += [self._put.popleft() for _ in range(count)]
        return self._ordered.popleft() if self._ordered else None

    @property
    def has_tasks(self) -> bool:
        return bool(self._put or self._ordered)

    def _wait(self, timeout: float | None) -> None:
        if timeout is not None and timeout <= 0:
            return
        self._asleep = True
        if not self._put:
            self._poller.poll(None if timeout is None else 1000 * timeout)
        self._asleep = False

    def _send(self, data: bytes, address: str) -> bool:
        with suppress(OSError):
            return self._socket.sendto(data, address) == len(data)
        return False

    def _receive(self) -> Iterator[Datagram]:
        """Such a socket has no permissions, so other users' datagrams are dropped here."""
        while ready := dict(self._poller.poll(0)):
            if self._bell in ready:
                os.eventfd_read(self._bell)
                continue
            data, [(_, _, sender)], _, _ = self._socket.recvmsg(LARGEST_DATAGRAM, socket.CMSG_SPACE(CREDENTIALS.size))
            if CREDENTIALS.unpack(sender)[1] != os.getuid():
                continue
            if data == CLOSE:
                self._poller.unregister(self._socket)
                self._socket.close()
            else:
                yield decode_datagram(data)
