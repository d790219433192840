"""The text front end: what a person would say for a text, as it arrives. The result is the same however it is divided.

Its steps are characters, Markdown and pauses, the pronunciation dictionary, and numbers and abbreviations.
"""

from collections import deque
from collections.abc import Collection, Sequence
from typing import Protocol

from omnitriton.protocol.parameters import Normalize
from omnitriton.text.characters import Cleaner
from omnitriton.text.markdown import Markdown
from omnitriton.text.normalizer import grammar
from omnitriton.text.pauses import Pause
from omnitriton.text.pronunciations import Pronouncer, read_dictionary
from omnitriton.text.rewriter import SPACING, Rewriter

SLICE = 256  # characters that are read at a time, so that a book starts as soon as a sentence does


class Step(Protocol):
    def feed(self, text: str, final: bool) -> str: ...


class FrontEnd:
    """Owns one stream's unread text, and its steps. The stage's engine thread runs it."""

    def __init__(self, markdown: Markdown | None = None, steps: Sequence[Step] = ()) -> None:
        """With no `markdown`, the text stays as it is."""
        self.unread = 0  # characters
        self._cleaner = Cleaner()
        self._markdown = markdown
        self._steps = steps
        self._texts: deque[str] = deque()
        self._at = 0  # in the first of them
        self._items: deque[str | Pause] = deque()
        self._closed = False
        self._flushed = False

    def add(self, text: str) -> None:
        self._texts.append(text)
        self.unread += len(text)

    def close(self) -> None:
        self._closed = True

    @property
    def exhausted(self) -> bool:
        return self._flushed and not self._items

    @property
    def to_come(self) -> int:
        """About how many characters."""
        return self.unread + sum(len(item) for item in self._items if isinstance(item, str))

    def next(self) -> str | Pause | None:
        """None if it needs more text, or has no more."""
        while not self._items and not self._flushed and (self._texts or self._closed):
            text = self._slice()
            self._flushed = self._closed and not self._texts
            self._items.extend(item for item in self._read(text, self._flushed) if item)
        return self._items.popleft() if self._items else None

    def _slice(self) -> str:
        if not self._texts:
            return ""
        text = self._texts[0][self._at : self._at + SLICE]
        self._at += len(text)
        self.unread -= len(text)
        if self._at == len(self._texts[0]):
            self._texts.popleft()
            self._at = 0
        return text

    def _read(self, text: str, final: bool) -> list[str | Pause]:
        if not self._markdown:
            return [text]
        items: list[str | Pause] = []
        words = ""
        for item in self._markdown.feed(self._cleaner.feed(text, final), final):
            if isinstance(item, Pause):
                items += [self._rewrite(words, final=True), item]
                words = ""
            else:
                words += item
        return [*items, self._rewrite(words, final)]

    def _rewrite(self, text: str, final: bool) -> str:
        for step in self._steps:
            text = step.feed(text, final)
        return text


class TextRules:
    """How one talker's texts are read. Making it loads the grammars, so that no request waits for them."""

    def __init__(self, pronunciations: str | None, reads_numbers: bool, marks: Collection[str] = ()) -> None:
        """A talker that `reads_numbers` was trained on digits and signs. `marks` are its own, such as "[breath]"."""
        self._dictionary = read_dictionary(pronunciations)
        self._usual = "markup" if reads_numbers else "full"
        self._marks = frozenset(marks)
        self.preview("[One](link), 2.", "full")

    def preview(self, text: str, normalize: Normalize = "auto", language: str | None = None) -> str:
        """The words for a whole text, with a line break for each pause."""
        front_end = self.front_end(normalize, language)
        front_end.add(text)
        front_end.close()
        return "".join("\n" if isinstance(item, Pause) else item for item in iter(front_end.next, None))

    def front_end(self, normalize: Normalize = "auto", language: str | None = None) -> FrontEnd:
        level = self._usual if normalize == "auto" else normalize
        if level == "off":
            return FrontEnd()
        steps: list[Step] = [Pronouncer(self._dictionary)] if self._dictionary else []
        steps.append(Rewriter(grammar(language) if level == "full" else SPACING))
        return FrontEnd(Markdown(self._marks), steps)
