"""How a launcher tells the fronts to take no new request, and learns that they have ended their open ones.

It puts a file in the repository. A front holds a shared lock on the repository's folder while it has requests.
"""

import fcntl
import os
from contextlib import suppress
from pathlib import Path


class Drain:
    def __init__(self, repository: Path, prefix: str = "") -> None:
        self._flag, self._folder = repository / f"{prefix}draining", os.open(repository, os.O_RDONLY)

    @property
    def begun(self) -> bool:
        return self._flag.exists()

    def hold(self, busy: bool) -> None:
        """A front takes hold before it looks at `begun`, so that no request slips between the two."""
        with suppress(OSError):  # not every file system has locks, and only a launcher's own folder needs them
            fcntl.flock(self._folder, fcntl.LOCK_NB | (fcntl.LOCK_SH if busy else fcntl.LOCK_UN))

    def begin(self) -> None:
        self._flag.touch()

    def finished(self) -> bool:
        try:
            fcntl.flock(self._folder, fcntl.LOCK_NB | fcntl.LOCK_EX)
        except BlockingIOError:
            return False
        self.hold(False)
        return True

    def close(self) -> None:
        os.close(self._folder)
