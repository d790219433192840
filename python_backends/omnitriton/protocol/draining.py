"""How a launcher tells the fronts to take no new request, and learns that they have ended their open ones.

It puts a file in the repository. Each front holds a shared lock on the repository's folder, and lets it go once it has
seen that file and has no request left.
"""

import fcntl
import os
import threading
from contextlib import suppress
from pathlib import Path

FLAG = "draining"
POLL_EVERY = 0.25  # seconds


class DrainWatcher:
    """A front's side. It polls from a thread of its own: in a sandbox, asking for a file can take milliseconds."""

    def __init__(self, repository: Path, prefix: str) -> None:
        self.over = False
        self._flag = repository / (prefix + FLAG)
        self._stopped = threading.Event()
        self._folder: int | None = os.open(repository, os.O_RDONLY)
        with suppress(OSError):  # not every file system has locks, and only a launcher's own folder needs them
            fcntl.flock(self._folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
        threading.Thread(target=self._poll, name="drain", daemon=True).start()

    def leave(self) -> None:
        if self._folder is not None:
            os.close(self._folder)
            self._folder = None

    def stop(self) -> None:
        self._stopped.set()

    def _poll(self) -> None:
        while not self._stopped.wait(POLL_EVERY):
            self.over = self._flag.exists()


def begin(repository: Path) -> None:
    (repository / FLAG).touch()


def finished(repository: Path) -> bool:
    folder = os.open(repository, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    finally:
        os.close(folder)
    return True
