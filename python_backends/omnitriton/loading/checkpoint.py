"""A checkpoint's files, in a folder or on the Hugging Face hub. No code from it is ever run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.lazy import lazy

hub = lazy("huggingface_hub")  # `omnitriton build` runs without it

DESCRIPTIONS = ["*.json", "*.jinja", "*.yaml", "*merges.txt", "tokenizer.model"]

T = TypeVar("T")

_only_descriptions = ContextVar("only_descriptions", default=False)


def split_revision(name: str) -> tuple[str, str | None]:
    """A hub name may end in `@` and a branch, a tag or a commit."""
    repository, _, revision = name.partition("@")
    return repository, revision or None


@contextmanager
def weights_left_on_the_hub() -> Iterator[None]:
    """Within it, asking for weights checks a folder's, and fetches none."""
    token = _only_descriptions.set(True)
    try:
        yield
    finally:
        _only_descriptions.reset(token)


@contextmanager
def fetching(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's errors have no common base
        raise SetupError(f"{name} is not on this machine, and the hub did not give it: {_told(error)}") from None


def _told(error: BaseException) -> str:
    """All of it on one line, with its cause: the hub puts its advice last, and hides a failed connection."""
    text = " ".join(str(error).split()) or type(error).__name__
    cause = error.__cause__ and _told(error.__cause__)
    return f"{text} ({cause})" if cause and cause not in text else text


class Checkpoint:
    """Owns the folder's path, and any thread may read through it. With `dummy`, weights are never fetched or read."""

    def __init__(self, name: str, dummy: bool = False) -> None:
        self.name = name
        self.dummy = dummy
        self.folder = self.fetch(DESCRIPTIONS)

    def json(self, file: str, required: bool = True) -> dict[str, Any]:
        if not required and not self.has(file):
            return {}
        try:
            return msgspec.convert(json.loads((self.folder / file).read_bytes()), dict)
        except (OSError, ValueError) as error:
            raise SetupError(f"{self.name} has no readable {file}: {error}") from None

    def description(self, file: str = "config.json") -> dict[str, Any]:
        """As `json`, to recognise it by: empty if the file cannot be read, which its own family will report."""
        with suppress(SetupError):
            return self.json(file)
        return {}

    def describes(self, *keys: str) -> bool:
        return self.description().keys() >= set(keys)

    def has(self, *files: str) -> bool:
        return any((self.folder / file).exists() for file in files)

    def weight_files(self, subfolder: str = "") -> list[Path]:
        index = self.json(str(Path(subfolder, "model.safetensors.index.json")), required=False)
        shards = sorted(set(index.get("weight_map", {}).values())) or ["model.safetensors"]
        return self.files(*(str(Path(subfolder, shard)) for shard in shards))

    def files(self, *names: str) -> list[Path]:
        """Weights by their names, fetched if need be."""
        if self.dummy or (_only_descriptions.get() and not Path(self.name).is_dir()):
            return []
        folder = self.fetch(list(names))
        if missing := [name for name in names if not (folder / name).exists()]:
            raise SetupError(f"{self.name} lacks {missing[0]}; --load-format dummy runs without weights")
        return [folder / name for name in names]

    def config(self, kind: type[T], file: str = "config.json") -> T:
        """The file as a msgspec struct."""
        try:
            return msgspec.convert(self.json(file), kind)
        except msgspec.ValidationError as error:
            raise SetupError(f"{file} of {self.name} is not supported: {error}") from None

    def first_of(self, *names: str) -> list[Path]:
        """As `files`, for the first of these that it has."""
        asked = (name for name in names if self.dummy or (self.fetch([name]) / name).exists())
        return self.files(next(asked, names[0]))

    def fetch(self, patterns: list[str], skipped: list[str] | None = None) -> Path:
        if Path(self.name).is_dir():
            return Path(self.name)
        repository, revision = split_revision(self.name)
        wanted = DESCRIPTIONS if _only_descriptions.get() else patterns
        with fetching(self.name):
            return Path(
                hub.snapshot_download(repository, revision=revision, allow_patterns=wanted, ignore_patterns=skipped)
            )
