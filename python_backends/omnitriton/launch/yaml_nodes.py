"""YAML that remembers where each value stands, so that an error can name the key and the line."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import yaml
from yaml.constructor import SafeConstructor

from omnitriton.protocol.errors import SetupError


class Entry(NamedTuple):
    """One YAML node, with the file, line and key that its errors name. The thread that launches reads it."""

    file: Path
    line: int
    key: str  # with those above it
    node: yaml.Node

    @classmethod
    def read(cls, file: Path) -> "Entry":
        try:
            node = yaml.compose(file.read_bytes(), yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise SetupError(f"{file}, line {line}: {' '.join(filter(None, [error.context, error.problem]))}") from None
        except (yaml.YAMLError, OSError, RecursionError) as error:
            raise SetupError(f"{file}: {' '.join(str(error).split())}") from None
        return cls(file, 1, "", node or yaml.MappingNode("", []))

    def fault(self, problem: str) -> SetupError:
        return SetupError(f"{self.file}, line {self.line}: {self.key}{': ' * bool(self.key)}{problem}")

    def unknown(self, known: Iterable[str]) -> SetupError:
        close = get_close_matches(self.key.rpartition(".")[2], list(known), 1)
        return self.fault("there is no such key" + "".join(f"; did you mean {key}?" for key in close))

    @property
    def empty(self) -> bool:
        return self.node.tag.endswith(":null") or not self.node.value

    def mapping(self) -> dict[str, "Entry"]:
        if self.empty:
            return {}
        if not isinstance(self.node, yaml.MappingNode):
            raise self.fault("expected keys and values")
        try:
            SafeConstructor().flatten_mapping(self.node)
        except yaml.MarkedYAMLError as error:
            raise self.fault(str(error.problem)) from None
        above = f"{self.key}." * bool(self.key)
        entries = {}
        for key, value in self.node.value:
            name = self._replace(node=key).text()
            entries[name] = Entry(self.file, key.start_mark.line + 1, above + name, value)
        return entries

    def items(self) -> list["Entry"]:
        if not self.empty and not isinstance(self.node, yaml.SequenceNode):
            raise self.fault("expected a list, with a dash before each item")
        nodes = [] if self.empty else self.node.value
        return [Entry(self.file, node.start_mark.line + 1, f"{self.key}[{at}]", node) for at, node in enumerate(nodes)]

    def text(self) -> str:
        """As it was typed, so that a voice may be called `no` or `007`."""
        if not isinstance(self.node, yaml.ScalarNode):
            raise self.fault("expected one value")
        return self.node.value

    def value(self, shape: Any) -> Any:
        try:
            return msgspec.convert(SafeConstructor().construct_document(self.node), shape, strict=False)
        except (ValueError, yaml.YAMLError) as error:
            raise self.fault(" ".join(str(error).split())) from None
