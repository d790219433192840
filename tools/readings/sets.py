"""Sentences with the readings that a person might give them.

A line is a sentence. `{written=one reading|another}` marks each part that is not said as it is written, `\\n` is a line
break, and `¶` in a reading is a pause. Only letters, digits, signs and pauses are compared: not case, spaces or
punctuation, nor the "and" of "a hundred and one", nor "oh" against "zero". The readings are model-labelled.
"""

import re
from itertools import product
from pathlib import Path
from typing import NamedTuple

SAME = {
    r"\b(hundred|thousand|million) and\b": r"\1",
    r"\b(?:oh|zero)\b": "o",
    r"\ba (hundred|thousand)\b": r"one \1",
    r"[\s.,;:!?'\"()\u2018\u2019\u201c\u201d\u2014\u2026-]": "",
}


class Sentence(NamedTuple):
    text: str
    readings: list[str]

    def accepts(self, said: str) -> bool:
        """`said` has a line break for each pause."""
        return _comparable(re.sub(r"\n+", "¶", said)) in map(_comparable, self.readings)


def read_set(name: str) -> list[Sentence]:
    lines = Path(__file__).with_name(f"{name}.txt").read_text("utf-8").splitlines()
    return [_sentence(line.replace("\\n", "\n")) for line in lines]


def _sentence(line: str) -> Sentence:
    text = ""
    choices = []
    for at, piece in enumerate(re.split(r"\{([^{}]*)\}", line)):
        written, _, readings = piece.rpartition("=") if at % 2 else (piece, "", piece)
        text += written
        choices.append([f" {each} " for each in readings.split("|")] if at % 2 else [piece])
    return Sentence(text, ["".join(choice) for choice in product(*choices)])


def _comparable(words: str) -> str:
    words = " ".join(words.lower().split())
    for pattern, replacement in SAME.items():
        words = re.sub(pattern, replacement, words)
    return words
