"""Silence between two stretches of text: for a document's layout, or because a mark asks for it."""

from typing import NamedTuple

import regex

from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import LONGEST_PAUSE

LINE = 0.3  # seconds, like the next three
PARAGRAPH = 0.6
HEADING = 1.0  # before one
SCENE = 1.5
STRENGTHS = {"none": 0, "x-weak": 0.1, "weak": LINE, "medium": PARAGRAPH, "strong": HEADING, "x-strong": SCENE}
DURATION = regex.compile(r"(?i)([0-9]*[.,]?[0-9]+) *(ms|min)?")
STRENGTH = regex.compile("|".join(STRENGTHS))
ALLOWANCE = 600  # seconds that a text's marks may ask for, and a tenth of a second more for each character


class Pause(NamedTuple):
    seconds: float


def asked_seconds(mark: str) -> float:
    """Of `<break time="2s"/>`, `<break strength="weak"/>` or `[pause:500ms]`."""
    if duration := DURATION.search(mark):
        unit = {"ms": 0.001, "min": 60, "": 1}[(duration[2] or "").lower()]
        return min(float(duration[1].replace(",", ".")) * unit, LONGEST_PAUSE)
    strength = STRENGTH.search(mark)
    return STRENGTHS[strength[0]] if strength else PARAGRAPH


def check_allowance(seconds: float, characters: int) -> None:
    """Silence costs nothing to make, so a short request could otherwise fill the server's memory with it."""
    if seconds > (allowed := ALLOWANCE + characters / 10):
        raise RequestError("text_input", f"its pauses come to over {allowed:.0f} s, the most for a text of this length")
