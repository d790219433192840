"""A reply's tokens to the text that may be shown and spoken: stop texts and tool calls are kept out of both."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from omnitriton.protocol.messages import Text
from omnitriton.text.tool_calls import BARE_CALL, MARKERS, OPENINGS, Call, read_calls


class Detokenizer:
    """Owns one reply's tokens and text, and how much of each has been given out. The stage's engine thread runs it."""

    def __init__(self, tokenizer: Tokenizer, stops: list[str], tools: bool, bare_names: Collection[str] = ()) -> None:
        """A reply that is only JSON is a call too, if it names one of `bare_names`."""
        self.stopped = False
        self._tokenizer = tokenizer
        self._stream = DecodeStream(skip_special_tokens=True)
        self._stops = stops
        self._markers = stops + OPENINGS * tools
        self._tools = tools
        self._bare_names = bare_names
        self._special_markers = _special_markers(tokenizer) if tools else {}
        self._marker_characters = 0  # that those have added to the text
        self._text = ""
        self._tokens: list[int] = []
        self._ends: list[int] = []  # of each token's text
        self._sent_characters = 0
        self._sent_tokens = 0

    def push(self, token: int) -> Text:
        """What is now sure to be part of the reply. A tail that may grow into a marker is held back."""
        self._text += self._stream.step(self._tokenizer, token) or ""
        if token in self._special_markers:
            self._text += self._special_markers[token]
            self._marker_characters += len(self._special_markers[token])
        self._tokens.append(token)
        self._ends.append(len(self._text))
        if (stop := self._find(self._stops)) is not None:
            self._text = self._text[:stop]
            self.stopped = True
        if self._bare_names and not self._sent_characters and BARE_CALL.match(self._text, partial=True):
            return Text("")
        marker = self._find(self._markers)
        return self._release(self._partial_marker() if marker is None else marker)

    def end(self) -> tuple[Text, list[Call]]:
        """Whatever was held back, and the tool calls in OpenAI's form. A malformed call stays text."""
        if not self.stopped:  # bytes that never became a whole character
            self._text += self._tokenizer.decode(self._tokens)[len(self._text) - self._marker_characters :]
        calls = read_calls(self._text[self._sent_characters :], self._bare_names) if self._tools else []
        return (Text("") if calls else self._release(len(self._text), whole=not self.stopped)), calls

    def _find(self, markers: list[str]) -> int | None:
        return min(
            (at for marker in markers if (at := self._text.find(marker, self._sent_characters)) >= 0), default=None
        )

    def _partial_marker(self) -> int:
        text = self._text
        markers = self._markers
        starts = range(self._sent_characters, len(text)) if markers else ()
        return next((at for at in starts if any(marker.startswith(text[at:]) for marker in markers)), len(text))

    def _release(self, end: int, whole: bool = False) -> Text:
        start = self._sent_characters
        first_token = self._sent_tokens
        self._sent_characters = end
        self._sent_tokens = bisect_right(self._ends, end)
        if self._stops and not whole:  # later tokens have no text yet, and may be a stop text's first bytes
            self._sent_tokens = min(self._sent_tokens, bisect_left(self._ends, end) + bool(end))
        return Text(self._text[start:end], self._tokens[first_token : self._sent_tokens])


def _special_markers(tokenizer: Tokenizer) -> dict[int, str]:
    """Those that decoding leaves out."""
    tokens = {tokenizer.token_to_id(marker): marker for marker in MARKERS}
    return {token: marker for token, marker in tokens.items() if token is not None and not tokenizer.decode([token])}
