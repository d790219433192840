"""A transcript's segments as SubRip or WebVTT subtitles."""

import html
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from omnitriton.protocol.transcripts import Segment, Word

LINE_COLUMNS = 42  # a Chinese, Japanese or Korean character takes two
USUAL_CUE_COLUMNS = 76  # two lines are seldom both full
CLAUSE_COLUMNS = 16  # how far a break moves from the middle, to fall at a clause's end or in a pause
LONGEST_CUE = 7.0  # seconds
BRIDGED_GAP = 1.0  # seconds. Within a segment, a cue stays up over a shorter gap, so that nothing flickers
SHORTEST_CUE_MS = 10
BLANKS = re.compile(r"[\s\x00-\x1f\x7f]+")
CLAUSE_END = re.compile(r"[,;:.?!\u060c\u0964\u3001\u3002\uff01\uff0c\uff1a\uff1b\uff1f]\W*$")
# An invisible word joiner goes after what no escape protects: in both formats, what some readers take for a cue's
# times or a styling code; and in SubRip, which has no escapes, what opens a tag, an entity or an arrow.
CODES = re.compile(r"\d:(?=\d\d?[.,]\d)|\{(?=.*\})|\\", re.DOTALL)
MARKUP = re.compile(r"<(?=.*>)|&(?=#?\w+;)|--(?=>)", re.DOTALL)
JOINED = "\\g<0>\N{WORD JOINER}"


class Cue(NamedTuple):
    start_ms: int
    end_ms: int
    text: str  # one line or two


class _Span(NamedTuple):
    """Text that no break divides, with any space after it."""

    text: str
    start: float
    end: float


def srt(segments: Iterable[Segment]) -> str:
    return _blocks(segments, ",", lambda text: MARKUP.sub(JOINED, text))


def vtt(segments: Iterable[Segment]) -> str:
    return "WEBVTT\n\n" + _blocks(segments, ".", lambda text: html.escape(text, quote=False))


WRITERS = {"srt": srt, "vtt": vtt}


def cues(segments: Iterable[Segment]) -> Iterator[Cue]:
    """In order, and none empty or overlapping. One leaves its segment only if that has no time left for it."""
    end_ms = 0
    for segment in segments:
        groups = _groups(_spans(segment))
        for at, group in enumerate(groups):
            start = group[0].start
            following = groups[at + 1][0].start if at + 1 < len(groups) else segment.end
            end = following if following - group[-1].end < BRIDGED_GAP else group[-1].end
            start_ms = max(round(1000 * start), end_ms)
            end_ms = max(round(1000 * min(end, start + LONGEST_CUE)), start_ms + SHORTEST_CUE_MS)
            yield Cue(start_ms, end_ms, "\n".join(_lines(group)))


def _blocks(segments: Iterable[Segment], decimal_mark: str, escape: Callable[[str], str]) -> str:
    blocks = []
    for number, cue in enumerate(cues(segments), 1):
        times = f"{_clock(cue.start_ms, decimal_mark)} --> {_clock(cue.end_ms, decimal_mark)}"
        blocks.append(f"{number}\n{times}\n{CODES.sub(JOINED, escape(cue.text))}\n\n")
    return "".join(blocks)


def _clock(milliseconds: int, decimal_mark: str) -> str:
    seconds, milliseconds = divmod(milliseconds, 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{milliseconds:03}"


def _characters(segment: Segment) -> Iterator[_Span]:
    """Each has an equal share of its word's time, or without words, of the segment's. Spaces take none."""
    end = segment.start
    for word in segment.words or [Word(segment.text, segment.start, segment.end, 1)]:
        text = BLANKS.sub(" ", word.word)
        start = min(max(word.start, end), segment.end)
        end = min(max(word.end, start), segment.end)
        share = (end - start) / max(len(text.replace(" ", "")), 1)
        for character in text:
            seconds = 0 if character == " " else share
            yield _Span(character, start, start + seconds)
            start += seconds


def _spans(segment: Segment) -> list[_Span]:
    spans: list[_Span] = []
    for character in _characters(segment):
        if character.text == " ":
            if spans:
                spans[-1] = spans[-1]._replace(text=spans[-1].text.rstrip() + " ")
        elif not spans or _may_break(spans[-1].text, character.text):
            spans.append(character)
        else:
            spans[-1] = _Span(spans[-1].text + character.text, spans[-1].start, character.end)
    return spans


def _may_break(before: str, character: str) -> bool:
    if before.endswith(" ") or _columns(before + character) > LINE_COLUMNS:
        return True
    closes = unicodedata.category(character) in ("Pe", "Pf", "Po", "Lm", "Mn", "Mc")
    opens = unicodedata.category(before[-1]) in ("Ps", "Pi")
    return (is_unspaced(before[-1]) or is_unspaced(character)) and not (closes or opens)


def is_unspaced(character: str) -> bool:
    """Of Chinese or Japanese. Korean is as wide, but has spaces to break at."""
    return _columns(character) == 2 and not unicodedata.name(character, "").startswith("HANGUL")


def _columns(text: str) -> int:
    shown = [character for character in text if unicodedata.category(character) != "Mn"]
    return len(shown) + sum(unicodedata.east_asian_width(character) in "WF" for character in shown)


def _text(spans: Sequence[_Span]) -> str:
    return "".join(span.text for span in spans).rstrip()


def _groups(spans: Sequence[_Span]) -> list[Sequence[_Span]]:
    """The spans of each cue. They are divided evenly, so that no cue is left with a stray word."""
    if len(spans) < 2:
        return [spans] if spans else []
    seconds = spans[-1].end - spans[0].start
    if seconds <= LONGEST_CUE and _lines(spans):
        return [spans]
    count = max(2, math.ceil(_columns(_text(spans)) / USUAL_CUE_COLUMNS), math.ceil(seconds / LONGEST_CUE))
    at = _breaks(spans, count // 2 / count)[0]
    return _groups(spans[:at]) + _groups(spans[at:])


def _lines(spans: Sequence[_Span]) -> list[str]:
    """Empty if two cannot hold the text."""
    columns = _columns(_text(spans))
    if columns <= LINE_COLUMNS:
        return [_text(spans)]
    for at in _breaks(spans, 0.5) if columns <= 2 * LINE_COLUMNS + 1 else ():
        lines = [_text(spans[:at]), _text(spans[at:])]
        if max(map(_columns, lines)) <= LINE_COLUMNS:
            return lines
    return []


def _breaks(spans: Sequence[_Span], share: float) -> list[int]:
    """Every place to break, best first: near that share of the text, and where the speaker broke too."""
    columns = [0, *accumulate(_columns(span.text) for span in spans)]

    def cost(at: int) -> float:
        pause = spans[at].start - spans[at - 1].end
        ends_clause = bool(CLAUSE_END.search(spans[at - 1].text))
        return abs(columns[at] - share * columns[-1]) - CLAUSE_COLUMNS * (ends_clause + pause)

    return sorted(range(1, len(spans)), key=cost)
