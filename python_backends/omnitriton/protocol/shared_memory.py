"""Bytes that pass between the server's processes in memory that both can read, where envelopes would be too slow."""

import mmap
import os
import resource
import secrets
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import SharedMemory

PREFIX = "omnitriton-"
NAME_BYTES = 16


class SharedFile:
    """It is written once and then only read. The kernel frees it when this object and every reader are gone.

    It is an anonymous file, so it needs no room in /dev/shm, and a process that is killed leaves nothing behind.
    """

    def __init__(self, size: int) -> None:
        name = secrets.token_hex(NAME_BYTES)
        self._descriptor = os.memfd_create(PREFIX + name)
        weakref.finalize(self, os.close, self._descriptor)
        os.ftruncate(self._descriptor, size)
        self.place = SharedMemory(os.getpid(), self._descriptor, name)

    def populate(self) -> None:
        """Gives it its pages, which takes longer than writing them. Another thread may be writing meanwhile."""
        mmap.mmap(self._descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE).close()

    def write(self, data: memoryview, offset: int = 0) -> None:
        while data:
            written = os.pwrite(self._descriptor, data, offset)
            data = data[written:]
            offset += written


def allow_many_files() -> int:
    """Lifts this process's limit on open files as far as it goes, and returns that."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return most


@contextmanager
def opened(place: SharedMemory) -> Iterator[Path]:
    """A path of the reader's own."""
    theirs = Path(f"/proc/{place.process}/fd/{place.descriptor}")
    try:
        _check_name(theirs, place)
        with theirs.open("rb", buffering=0) as file:
            ours = Path(f"/proc/self/fd/{file.fileno()}")
            _check_name(ours, place)  # the sender may have closed it meanwhile, and opened another
            yield ours
    except FileNotFoundError:
        raise RequestError("in", "the sender no longer holds some shared memory") from None


def _check_name(link: Path, place: SharedMemory) -> None:
    if len(place.name) != 2 * NAME_BYTES or not str(link.readlink()).startswith(f"/memfd:{PREFIX}{place.name}"):
        raise FileNotFoundError(link)
