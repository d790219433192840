"""A talker's text, as tokens in passages. Each passage is one run of the talker."""

from collections import deque
from typing import NamedTuple

from omnitriton.errors import RequestError
from omnitriton.families.chat_format import ChatFormat
from omnitriton.families.splitting import Passages, is_speakable, weight
from omnitriton.messages import Speech, Text


class Piece(NamedTuple):
    tokens: list[int]
    text: str
    speakable: bool
    ends: bool  # its passage

    @property
    def weight(self) -> int:
        return weight(self.text)


class Script:
    continues = True  # whether another passage may follow one that the talker ended early
    exhausted = False
    progress: float | None = None

    def add(self, text: Text) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def next(self) -> Piece | None:
        raise NotImplementedError


class WrittenScript(Script):
    """Text from a caller, or from a thinker with another vocabulary."""

    def __init__(self, speech: Speech, tokenizer: ChatFormat, brisk: bool = False) -> None:
        self._passages, self._tokenizer, self._live = Passages(brisk and speech.live), tokenizer, speech.live
        self._passages.add(speech.text)
        self._passages.closed = not speech.live

    def add(self, text: Text) -> None:
        self._passages.add(text.text)

    def close(self) -> None:
        self._passages.closed = True

    def next(self) -> Piece | None:
        if self.exhausted:
            return None
        if not (found := self._passages.next_word() if self._live else (self._passages.next_passage(), True)):
            return None
        (text, ends), self.exhausted = found, self._passages.exhausted
        if not self._live and (self.progress is not None or not self.exhausted):
            self.progress = self._passages.progress
        return Piece(self._tokenizer.plain(text), text, is_speakable(text), ends)


class ThoughtScript(Script):
    """The tokens of a thinker that was trained with this talker: one passage, however long."""

    continues = False

    def __init__(self, tokens: list[int], vocabulary: int) -> None:
        self._pieces, self._vocabulary = deque([Piece(tokens, "", bool(tokens), False)]), vocabulary

    def add(self, text: Text) -> None:
        if not all(0 <= token < self._vocabulary for token in text.tokens):
            raise RequestError("in", "the text has tokens that the model does not know")
        self._pieces.append(Piece(text.tokens, text.text, bool(text.tokens), False))

    def close(self) -> None:
        self._pieces.append(Piece([], "", False, True))

    def next(self) -> Piece | None:
        piece = self._pieces.popleft() if self._pieces else None
        self.exhausted |= bool(piece and piece.ends)
        return piece
