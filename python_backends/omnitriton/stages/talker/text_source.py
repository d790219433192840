"""A talker's text, as tokens in passages. Each passage is one run of the talker."""

from collections import deque
from typing import NamedTuple

from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Body, Close, Speech, Text
from omnitriton.text.chat_template import ChatTemplate
from omnitriton.text.front_end import TextRules
from omnitriton.text.segmenter import is_speakable, weight
from omnitriton.text.spoken_text import SpokenText


class Piece(NamedTuple):
    tokens: list[int]
    text: str
    speakable: bool
    ends: bool  # its passage
    pause: float = 0  # seconds after that

    @property
    def weight(self) -> int:
        return weight(self.text)


class TextSource:
    continues = True  # whether another passage may follow one that the talker ended early
    exhausted = False
    progress: float | None = None

    def feed(self, body: Body) -> None:
        """Takes what concerns it of a stream's messages."""
        if isinstance(body, Text):
            self.add(body)
        elif isinstance(body, Close):
            self.close()

    def add(self, text: Text) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def next(self) -> Piece | None:
        raise NotImplementedError


class SegmentedText(TextSource):
    """Text from a caller, or from a thinker with another vocabulary."""

    def __init__(
        self,
        speech: Speech,
        tokenizer: ChatTemplate,
        rules: TextRules,
        low_latency: bool = False,
        language: str | None = None,
    ) -> None:
        front_end = rules.front_end(speech.parameters.normalize, language)
        self._text = SpokenText.words(front_end, low_latency) if speech.live else SpokenText.passages(front_end)
        self._tokenizer = tokenizer
        self._live = speech.live
        self._text.add(speech.text)
        if not speech.live:
            self._text.close()

    def add(self, text: Text) -> None:
        self._text.add(text.text)

    def close(self) -> None:
        self._text.close()

    def next(self) -> Piece | None:
        if not (segment := self._text.next()):
            return None
        text, ends, pause = segment
        self.exhausted = self._text.exhausted
        if not self._live and (self.progress is not None or not self.exhausted):
            self.progress = self._text.progress
        return Piece(self._tokenizer.plain(text), text, is_speakable(text), ends, pause)


class ThinkerTokens(TextSource):
    """The tokens of a thinker that was trained with this talker: one passage, however long."""

    continues = False

    def __init__(self, tokens: list[int], vocabulary: int) -> None:
        self._pieces = deque([Piece(tokens, "", bool(tokens), False)])
        self._vocabulary = vocabulary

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
