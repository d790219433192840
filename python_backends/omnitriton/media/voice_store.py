"""Cloned voices on disk: one JSON file each, so that a write is one rename and servers can share the folder.

A voice keeps its clip, not a model's encoding of it, so it works with any checkpoint that clones.
"""

import os
import re
import time
import unicodedata
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import quote, unquote_to_bytes

import msgspec

from omnitriton.protocol.errors import RequestError

FORMAT = 2  # the first had no sample rate
LOWEST_RATE = 8000
HIGHEST_RATE = 48_000
NAME = re.compile(r"\w[\w .-]{0,63}")
# Some scripts spell with these: the two joiners, middle dots, Tibetan's tsheg, Hebrew's geresh, and apostrophes.
SPELLING_SIGNS = "\u200c\u200d\u00b7\u30fb\u0f0b\u05f3\u2019'"
LONGEST_STEM = 250  # bytes
STALE = 3600  # seconds, after which an unfinished upload's file belongs to a server that died


class Clip(msgspec.Struct, frozen=True):
    samples: bytes  # mono little-endian float32
    text: str | None = None  # what it says
    sample_rate: Annotated[int, msgspec.Meta(ge=LOWEST_RATE, le=HIGHEST_RATE)] = 24_000


class _Header(msgspec.Struct):
    format: int


def canonical(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip().lower())


def _is_allowed(name: str) -> bool:
    """A vowel sign or an accent may stand wherever a full stop may. `\\w` matches neither."""
    spelled = ("." if unicodedata.category(each) in ("Mn", "Mc") or each in SPELLING_SIGNS else each for each in name)
    return len(name) <= LONGEST_STEM and bool(NAME.fullmatch("".join(spelled)))


def _name_of(path: Path) -> str:
    return unquote_to_bytes(os.fsencode(path.stem)).decode(errors="replace")


class VoiceStore:
    """Owns a folder of cloned voices, by their canonical names. It keeps nothing in memory, so any thread of the
    `voices` model or of a talker may use it.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def names(self) -> list[str]:
        return sorted(name for path in self.folder.glob("*.json") if self._path(name := _name_of(path)) == path)

    def __contains__(self, name: str) -> bool:
        return (path := self._path(name)) is not None and path.exists()

    def add(self, name: str, clip: Clip) -> None:
        """Replaces a voice of the same name. A reader sees the old one or the new one, whole."""
        if not (path := self._path(name)):
            raise RequestError(
                "name", "expected up to 64 letters, digits, spaces, '_', '.' and '-', a letter or digit first"
            )
        self.folder.mkdir(parents=True, exist_ok=True)
        self._sweep()
        draft = self.folder / f".{uuid.uuid4().hex}.upload"
        try:
            with draft.open("xb") as file:
                file.write(msgspec.json.encode({"format": FORMAT} | msgspec.structs.asdict(clip)))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def load(self, name: str) -> Clip:
        try:
            data = self._existing(name, "voice").read_bytes()
            if (version := msgspec.json.decode(data, type=_Header).format) not in range(1, FORMAT + 1):
                problem = f"{name!r} is stored in format {version}, and this release reads up to {FORMAT}"
                raise RequestError("voice", problem)
            return msgspec.json.decode(data, type=Clip)
        except (OSError, msgspec.DecodeError) as error:
            raise RequestError(
                "voice", f"the file of {name!r} cannot be read, so add the voice again: {error}"
            ) from None

    def remove(self, name: str) -> None:
        self._existing(name, "name").unlink(missing_ok=True)

    def _path(self, name: str) -> Path | None:
        """The name is percent-encoded, or in UTF-8 if that would be too long for a file."""
        if not _is_allowed(name):
            return None
        stems = (quote(name, safe="").encode(), name.encode())
        return next((self.folder / f"{os.fsdecode(stem)}.json" for stem in stems if len(stem) <= LONGEST_STEM), None)

    def _existing(self, name: str, field: str) -> Path:
        if not (path := self._path(name)) or not path.exists():
            raise RequestError(field, f"there is no cloned voice {name[:80]!r}")
        return path

    def _sweep(self) -> None:
        for draft in self.folder.glob(".*.upload"):
            with suppress(OSError):
                if draft.stat().st_mtime < time.time() - STALE:
                    draft.unlink()
