"""An operator's pronunciation dictionary: a YAML or JSON file that maps what is written to what is said."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import yaml

from omnitriton.protocol.errors import SetupError
from omnitriton.text.characters import Cleaner
from omnitriton.text.segmenter import UNSPACED

LETTER = re.compile(rf"[^\W{UNSPACED}]")
UNIT = re.compile(rf"(?<!{LETTER.pattern}){LETTER.pattern}{{1,64}}|[{UNSPACED}]|[^\w\s]")  # what an entry starts with
FORM = "expected lines such as `SQL: sequel`"


class Entry(NamedTuple):
    written: str
    spoken: str

    def agrees_with(self, text: str) -> bool:
        """As far as `text` goes. An entry in lower case stands for every case."""
        text = text.replace("\u2019", "'")
        return self.written.startswith(text) or self.written.startswith(text.lower())


Dictionary = Mapping[str, list[Entry]]  # by their first word in lower case, the longest first


def read_dictionary(path: str | None) -> Dictionary:
    if not path:
        return {}
    try:
        with Path(path).expanduser().open("rb") as file:
            root = yaml.compose(file, yaml.BaseLoader)
    except yaml.reader.ReaderError as error:
        raise SetupError(f"pronunciations: {path} is not UTF-8 text (byte {error.position})") from None
    except (OSError, yaml.YAMLError) as error:
        raise SetupError(f"pronunciations: {path} cannot be read; {FORM}: {error}") from None
    if root and not isinstance(root, yaml.MappingNode):
        raise SetupError(f"pronunciations: {path}: {FORM}")
    pairs: dict[str, str] = {}
    for key, value in root.value if root else ():
        place = f"pronunciations: {path}, line {key.start_mark.line + 1}"
        written = _scalar(key).replace("\u2019", "'")
        spoken = _scalar(value)
        if not (UNIT.match(written) and spoken):
            raise SetupError(f"{place}: {FORM}")
        if pairs.setdefault(written, spoken) != spoken:
            raise SetupError(f"{place}: {written!r} is already said as {pairs[written]!r}")
    return indexed(pairs)


def indexed(pairs: Mapping[str, str]) -> Dictionary:
    dictionary: dict[str, list[Entry]] = {}
    for written in sorted(pairs, key=lambda written: (-len(written), written.islower())):
        dictionary.setdefault(UNIT.findall(written)[0].lower(), []).append(Entry(written, pairs[written]))
    return dictionary


def _scalar(node: yaml.Node) -> str:
    return " ".join(Cleaner().feed(node.value, final=True).split()) if isinstance(node, yaml.ScalarNode) else ""


class Pronouncer:
    """Owns the end of one text for as long as it may be the start of an entry."""

    def __init__(self, dictionary: Dictionary) -> None:
        self._dictionary = dictionary
        self._text = " "  # the last character that was passed on, and then what waits

    def feed(self, text: str, final: bool) -> str:
        text = self._text + text
        said = []
        done = 1
        stop = len(text)
        for unit in UNIT.finditer(text, 1):
            start = unit.start()
            if start < done:
                continue
            entries = self._dictionary.get(unit[0].lower(), ())
            fitting = [entry for entry in entries if entry.agrees_with(text[start : start + len(entry.written)])]
            growing = unit.end() == len(text) and LETTER.match(unit[0])
            if not final and (growing or any(start + len(entry.written) >= len(text) for entry in fitting)):
                stop = start
                break
            if entry := next((each for each in fitting if _ends_at(text, start + len(each.written))), None):
                said += [text[done:start], entry.spoken]
                done = start + len(entry.written)
        self._text = " " if final else text[stop - 1 :]
        return "".join([*said, text[done:stop]])


def _ends_at(text: str, end: int) -> bool:
    return end <= len(text) and not (LETTER.match(text, end - 1) and LETTER.match(text, end))
