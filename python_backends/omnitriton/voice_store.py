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
from urllib.parse import quote, unquote

import msgspec

from omnitriton.errors import RequestError

FORMAT = 1
NAME = re.compile(r"\w[\w .-]{0,63}")
STALE = 3600  # seconds, after which an unfinished upload's file belongs to a server that died


class Clip(msgspec.Struct, frozen=True):
    samples: bytes  # mono little-endian float32 at 24 kHz
    text: str | None = None  # what it says


class _Header(msgspec.Struct):
    format: int


def canonical(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip()).lower()


class VoiceStore:
    """Names are canonical."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def names(self) -> list[str]:
        return sorted(name for path in self.folder.glob("*.json") if self._path(name := unquote(path.stem)) == path)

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
                file.write(msgspec.json.encode({"format": FORMAT, "text": clip.text, "samples": clip.samples}))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def load(self, name: str) -> Clip:
        try:
            data = self._existing(name, "voice").read_bytes()
            if (version := msgspec.json.decode(data, type=_Header).format) != FORMAT:
                raise RequestError("voice", f"{name!r} is stored in format {version}, and this release reads {FORMAT}")
            return msgspec.json.decode(data, type=Clip)
        except (OSError, msgspec.DecodeError) as error:
            raise RequestError(
                "voice", f"the file of {name!r} cannot be read, so add the voice again: {error}"
            ) from None

    def remove(self, name: str) -> None:
        self._existing(name, "name").unlink(missing_ok=True)

    def _path(self, name: str) -> Path | None:
        stem = quote(name, safe="")
        return self.folder / f"{stem}.json" if NAME.fullmatch(name) and len(stem) <= 250 else None

    def _existing(self, name: str, field: str) -> Path:
        if not (path := self._path(name)) or not path.exists():
            raise RequestError(field, f"there is no cloned voice {name[:80]!r}")
        return path

    def _sweep(self) -> None:
        for draft in self.folder.glob(".*.upload"):
            with suppress(OSError):
                if draft.stat().st_mtime < time.time() - STALE:
                    draft.unlink()
