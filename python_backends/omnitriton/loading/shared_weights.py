"""Weights that several stages need, held once on each device.

Every stage loads such a part as usual, but keeps its matrices in memory that all of them map. They write the same bytes
to the same places, so none waits for another, and any may start first, stop or be reloaded.
"""

import errno
import os
import socket
import struct
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from omnitriton.layers.weights import Weights
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.memory import SharedNeed
from omnitriton.loading.weights import MetaWeights
from omnitriton.ops import shareable
from omnitriton.protocol.errors import SetupError

ALIGNMENT = 256  # bytes
CREDENTIALS = struct.Struct("iII")  # a peer's process, user and group

T = TypeVar("T")
Load = Callable[[Weights, Any], T]  # a function or a class that makes a part, from its weights and a config


def shared_need(checkpoint: Checkpoint, dtype: torch.dtype, load: Load[object], config: Any) -> SharedNeed:
    layout = _Layout(None)
    load(MetaWeights(dtype).kept_by(layout.keep), config)
    return SharedNeed(f"{load.__qualname__} of {checkpoint.name} in {dtype}", layout.size)


def load_shared(checkpoint: Checkpoint, weights: Weights, load: Load[T], config: Any) -> T:
    """Whatever `load` passes to `Weights.linear` or `Weights.kept` is shared with this server's other stages."""
    place = weights.device.place
    name, size = shared_need(checkpoint, weights.device.dtype, load, config)
    server = Path("/proc/self/ns/pid").readlink(), os.getppid()
    # Files that have been replaced are other weights, which must not overwrite those in use.
    identity = repr((server, place, name, config, weights.version))
    descriptor = _find_or_allocate(f"\0omnitriton-{uuid.uuid5(uuid.NAMESPACE_OID, identity).hex}", place, size)
    return load(weights.kept_by(_Layout(shareable.mapped(descriptor, place, size)).keep), config)


class _Layout:
    """Lays tensors end to end in `memory`. With none, it only measures them."""

    def __init__(self, memory: Tensor | None) -> None:
        self.size = 0
        self._memory = memory

    def keep(self, tensor: Tensor) -> Tensor:
        start = self.size
        self.size += tensor.nbytes + -tensor.nbytes % ALIGNMENT
        if self._memory is None:
            return tensor
        return self._memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _find_or_allocate(address: str, place: torch.device, size: int) -> int:
    """The memory's descriptor. Each holder also has the listening socket, so the address lasts as the memory does."""
    while True:
        if listener := _listen(address):
            try:
                descriptors = [shareable.allocate(place, size), listener.detach()]
            finally:
                listener.close()
        else:
            descriptors = _ask(address)
        if descriptors:
            threading.Thread(target=_hand_out, args=descriptors, name="shared weights", daemon=True).start()
            return descriptors[0]


def _listen(address: str) -> socket.socket | None:
    """None if another stage was first."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    listener.listen()
    return listener


def _ask(address: str) -> list[int]:
    """Nothing if that stage is not listening yet, or has just stopped."""
    with suppress(ConnectionError), socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        if not _is_ours(connection):
            raise SetupError(f"another user holds the socket {address[1:]}, by which the stages share their weights")
        return socket.recv_fds(connection, 1, 2)[1]
    return []


def _hand_out(memory: int, listening: int) -> None:
    listener = socket.socket(fileno=listening)
    while True:
        with suppress(ConnectionError), listener.accept()[0] as connection:
            if _is_ours(connection):
                socket.send_fds(connection, [b"."], [memory, listening])


def _is_ours(connection: socket.socket) -> bool:
    _, user, _ = CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size))
    return user == os.geteuid()
