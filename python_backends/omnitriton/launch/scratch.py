"""The temporary folder of a launcher's repository. One that a killed launcher left goes at the next start."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PREFIX = "omnitriton-"
INNER = "temporary-repository"  # which marks the folder around it as ours. The fronts lock this one, for draining


@contextmanager
def temporary_repository() -> Iterator[Path]:
    for inner in Path(tempfile.gettempdir()).glob(f"{PREFIX}*/{INNER}"):
        with suppress(OSError), _locked(inner.parent, fcntl.LOCK_NB):  # or it is in use, or another user's
            shutil.rmtree(inner.parent)
    with tempfile.TemporaryDirectory(prefix=PREFIX, ignore_cleanup_errors=True) as outer, _locked(Path(outer)):
        inner = Path(outer, INNER)
        inner.mkdir()
        yield inner


@contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)
