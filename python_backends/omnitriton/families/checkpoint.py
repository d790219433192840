"""A checkpoint's files, in a folder or on the Hugging Face hub. No code from it is ever run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from huggingface_hub import snapshot_download

from omnitriton.errors import SetupError

DESCRIPTIONS = ["*.json", "*.jinja", "*.yaml", "*merges.txt", "tokenizer.model"]


@contextmanager
def fetching(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's errors have no common base
        cause = str(error).strip().splitlines()[0]
        raise SetupError(f"{name} is not on this machine, and the hub did not give it: {cause}") from None


class Checkpoint:
    """With `dummy`, the weights are never fetched or read."""

    def __init__(self, name: str, dummy: bool = False) -> None:
        self.name, self.dummy = name, dummy
        self.folder = self._fetch(DESCRIPTIONS)

    def json(self, file: str, required: bool = True) -> dict[str, Any]:
        if not required and not self.has(file):
            return {}
        try:
            return msgspec.convert(json.loads((self.folder / file).read_bytes()), dict)
        except (OSError, ValueError) as error:
            raise SetupError(f"{self.name} has no readable {file}: {error}") from None

    def has(self, *files: str) -> bool:
        return any((self.folder / file).exists() for file in files)

    def weight_files(self, subfolder: str = "") -> list[Path]:
        index = self.json(str(Path(subfolder, "model.safetensors.index.json")), required=False)
        shards = sorted(set(index.get("weight_map", {}).values())) or ["model.safetensors"]
        return self.files(*(str(Path(subfolder, shard)) for shard in shards))

    def files(self, *names: str) -> list[Path]:
        """Weights by their names, fetched if need be."""
        if self.dummy:
            return []
        folder = self._fetch(list(names))
        if missing := [name for name in names if not (folder / name).exists()]:
            raise SetupError(f"{self.name} lacks {missing[0]}; --load-format dummy runs without weights")
        return [folder / name for name in names]

    def _fetch(self, patterns: list[str]) -> Path:
        if Path(self.name).is_dir():
            return Path(self.name)
        with fetching(self.name):
            return Path(snapshot_download(self.name, allow_patterns=patterns))
