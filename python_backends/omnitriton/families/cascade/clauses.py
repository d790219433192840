"""Cuts arriving text into pieces to speak. The cuts are the same however the text was divided on its way here."""

import re

LONGEST = 240  # characters in a piece
OPENING = 80  # characters, after which the listener has enough to wait for whole sentences
CLOSERS = r"[\"')\]\u201d\u2019*_]*"
SENTENCE_END = rf"[.!?\u2026]{CLOSERS}(?=\s)|[\u3002\uff01\uff1f\n]"
CLAUSE_END = rf"[,;:]{CLOSERS}(?=\s)|[\uff0c\uff1b\u2014]"
NOT_AN_END = re.compile(r"(?:\b(?:Mrs?|Ms|Dr|Prof|St|Mt|Jr|Sr|vs|e\.g|i\.e|[A-HJ-Z])|^\s*\d+)\.$")


class Clauses:
    """The first pieces are clauses, for a quick start. Later ones are sentences, which sound better."""

    def __init__(self) -> None:
        self.closed = False
        self._text, self._at, self._given = "", 0, 0

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    @property
    def exhausted(self) -> bool:
        return self.closed and self._at == len(self._text)

    def next(self) -> str | None:
        """The next piece, if its end is known."""
        window = self._text[self._at : self._at + LONGEST + 1]
        if not (end := self._end_of(window)):
            return None
        self._at, self._given = self._at + end, self._given + end
        return window[:end]

    def _end_of(self, window: str) -> int:
        for match in re.finditer(SENTENCE_END if self._given > OPENING else f"{SENTENCE_END}|{CLAUSE_END}", window):
            if not NOT_AN_END.search(window[: match.end()]):
                return match.end()
        if len(window) <= LONGEST:
            return len(window) if self.closed else 0
        breaks = [*re.finditer(CLAUSE_END, window)] or [*re.finditer(r"\s", window)]
        return breaks[-1].end() if breaks else LONGEST
