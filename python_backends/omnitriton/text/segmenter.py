"""Cuts text into pieces to speak, as it arrives. No cut depends on how the text was divided on its way here."""

import re
from collections.abc import Iterator

CLOSERS = r"[\"')\]\u201d\u2019\u300d*_]*"
WIDE_STOPS = "\u3002\uff01\uff1f"
WIDE_COMMAS = "\uff0c\uff1b\u3001"
UNSPACED = "\u2e80-\u9fff\uf900-\ufaff"  # Chinese and Japanese, as a range of a character class
LINE_END = r"\n(?=\r?\n|[-*#]|\d+\.\s)"  # a paragraph's or a list item's; a book's other lines end mid-sentence
SENTENCE_END = re.compile(rf"[.!?\u2026\u0964]{CLOSERS}(?=\s)|[{WIDE_STOPS}]|{LINE_END}")
CLAUSE_END = re.compile(rf"[,;:]{CLOSERS}(?=\s)|[{WIDE_COMMAS}\u2014]")
ANY_END = re.compile(f"{SENTENCE_END.pattern}|{CLAUSE_END.pattern}")
PHRASE_END = re.compile(r"\S(?=\s(?:and|but|or|that|which|who|when|where|while|because|with|in|on|at|for|from|to)\s)")
SPACE = re.compile(r"\s")
ABBREVIATIONS = (
    "Mr|Mrs|Ms|Dr|Prof|Rev|Capt|Gen|Lt|Sgt|Col|Maj|Adm|Gov|Sen|Rep|Pres|Hon|Fr|St|Mt|Ft|Jr|Sr|Ph\\.D|"
    "Ave|Blvd|Rd|Ln|Hwy|Apt|Ste|Inc|Ltd|Corp|Co|Bros|Dept|[Ff]ig|[Vv]ol|[Cc]h|Eq|[Ee]xt|[Tt]el|[Ee]st|[Aa]pprox|"
    "Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec|Mon|Tues?|Wed|Thur?s?|Fri|Sat|vs|cf|pp|etc|et al"
)
NOT_AN_END = re.compile(rf"(?:\b(?:{ABBREVIATIONS}|[A-HJ-Z]|\w\.\w)|^\s*\d+)\.$")
WORD = re.compile(rf"\s*(?:[^\s{WIDE_STOPS}{WIDE_COMMAS}]{{1,24}}|(?=\S))[{WIDE_STOPS}{WIDE_COMMAS}]{{0,8}}")
SLOW = re.compile(r"[\d\u2e80-\ud7ff\uf900-\ufaff]")  # a digit or a CJK character is a syllable or more


def weight(text: str) -> int:
    """How long a text takes to say, in the time of a Latin letter."""
    return len(text) + 3 * len(SLOW.findall(text))


def is_speakable(text: str) -> bool:
    return any(map(str.isalnum, text))


class Segmenter:
    def __init__(self) -> None:
        self.closed = False
        self._text = ""
        self._at = 0
        self._given = 0

    def add(self, text: str) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0

    @property
    def exhausted(self) -> bool:
        return self.closed and self._at == len(self._text)

    @property
    def waiting(self) -> int:
        """Characters."""
        return len(self._text) - self._at

    def progress(self, to_come: int) -> float:
        return self._given / max(1, self._given + self.waiting + to_come)

    def _take(self, length: int) -> str:
        self._at += length
        self._given += length
        return self._text[self._at - length : self._at]


class ClauseSegmenter(Segmenter):
    """For a voice that says each piece by itself: clauses for a quick start, then sentences, which sound better."""

    LONGEST = 240  # characters
    OPENING = 80  # characters, after which the listener has enough to wait for whole sentences

    def next(self) -> str | None:
        """The next piece, if its end is known."""
        return self._take(self._end_of(self._text[self._at : self._at + self.LONGEST + 1])) or None

    def _end_of(self, window: str) -> int:
        for match in self._ends(window):
            if not NOT_AN_END.search(window[: match.end()]):
                return match.end()
        if len(window) <= self.LONGEST:
            return len(window) if self.closed else 0
        breaks = [*CLAUSE_END.finditer(window)] or [*SPACE.finditer(window)]
        return breaks[-1].end() if breaks else self.LONGEST

    def _ends(self, window: str) -> Iterator[re.Match[str]]:
        return (SENTENCE_END if self._given > self.OPENING else ANY_END).finditer(window)


class GrowingSegmenter(ClauseSegmenter):
    """For text that comes only a few times as fast as it is said, as a CPU's reply does. A piece is short enough to be
    written while those before it play, and the first is long enough to leave time for that.
    """

    SHORTEST_FIRST = 24  # characters
    GROWTH = 2  # the longest piece, as a multiple of all before it

    def _end_of(self, window: str) -> int:
        longest = self.GROWTH * max(self._given, self.SHORTEST_FIRST)
        if not self._given or longest >= self.LONGEST:
            return super()._end_of(window)
        end = super()._end_of(window[: longest + 1])
        if (end or len(window)) <= longest:
            return end
        breaks = (list(pattern.finditer(window, longest // 3, longest)) for pattern in (CLAUSE_END, PHRASE_END, SPACE))
        return next((found[-1].end() for found in breaks if found), longest)

    def _ends(self, window: str) -> Iterator[re.Match[str]]:
        return (match for match in super()._ends(window) if self._given + match.end() >= self.SHORTEST_FIRST)


class PassageSegmenter(Segmenter):
    """Owns one stream's unspoken text, for a talker that reads a paragraph in one breath and can start on its first
    words. The stage's engine thread runs it.
    """

    # From each of these weights on, a passage ends at the next such break.
    SENTENCES = 300
    CLAUSES = 450
    LONGEST = 600

    def __init__(self, low_latency: bool = False) -> None:
        """With `low_latency`, every sentence ends a passage."""
        super().__init__()
        self._weight = 0
        self._shortest = 0 if low_latency else self.SENTENCES

    def next_word(self) -> tuple[str, bool] | None:
        """The next word with the space before it, if it is complete, and whether it ends a passage."""
        match = WORD.match(self._text, self._at)
        end = match.end() if match else len(self._text)
        if end == len(self._text) and not self.closed:
            return None
        word = self._take(end - self._at)
        word = word if self._weight else word.lstrip()
        self._weight += weight(word)
        ends = self.exhausted or self._is_break(word)
        if ends:
            self._weight = 0
        return word, ends

    def next_passage(self) -> str:
        """Of a text that is closed, or well past a passage. What is short enough for one is not cut or respaced."""
        if len(self._text) - self._at <= self.LONGEST and weight(self._text[self._at :]) <= self.LONGEST:
            first = not self._given
            rest = self._take(len(self._text) - self._at)
            return rest if first else " ".join(rest.split())
        words = []
        while found := self.next_word():
            words.append(found[0])
            if found[1]:
                break
        return " ".join("".join(words).split())

    def _is_break(self, word: str) -> bool:
        def ends_with(pattern: re.Pattern[str]) -> bool:
            return any(match.end() == len(word) for match in pattern.finditer(word + " "))

        if self._weight >= self.LONGEST or (self._weight >= self.CLAUSES and ends_with(CLAUSE_END)):
            return True
        return self._weight >= self._shortest and ends_with(SENTENCE_END) and not NOT_AN_END.search(word)
