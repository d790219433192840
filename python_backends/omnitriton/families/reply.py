"""A reply's tokens to the text that may be shown and spoken: stop texts and tool calls are kept out of both."""

import json
import re
import uuid
from bisect import bisect_right
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from omnitriton.messages import Text

TOOL_CALL = "<tool_call>"
WHOLE_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


class Reply:
    def __init__(self, tokenizer: Tokenizer, stops: list[str], tools: bool) -> None:
        self.stopped = False
        self._tokenizer, self._stream = tokenizer, DecodeStream(skip_special_tokens=True)
        self._stops, self._markers = stops, stops + [TOOL_CALL] * tools
        self._text = ""
        self._tokens: list[int] = []
        self._ends: list[int] = []  # of each token's text
        self._shown = self._spoken = 0  # characters and tokens given out

    def push(self, token: int) -> Text:
        """What is now sure to be part of the reply. A tail that may grow into a marker is held back."""
        self._text += self._stream.step(self._tokenizer, token) or ""
        self._tokens.append(token)
        self._ends.append(len(self._text))
        if (stop := self._find(self._stops)) is not None:
            self._text, self.stopped = self._text[:stop], True
        marker = self._find(self._markers)
        return self._release(self._partial_marker() if marker is None else marker)

    def end(self) -> tuple[Text, list[dict[str, Any]]]:
        """Whatever was held back, and the tool calls in OpenAI's form. A malformed call stays text."""
        if not self.stopped:  # bytes that never became a whole character
            self._text += self._tokenizer.decode(self._tokens)[len(self._text) :]
        calls = _tool_calls(self._text[self._shown :]) if TOOL_CALL in self._markers else []
        return (Text("") if calls else self._release(len(self._text))), calls

    def _find(self, markers: list[str]) -> int | None:
        return min((at for marker in markers if (at := self._text.find(marker, self._shown)) >= 0), default=None)

    def _partial_marker(self) -> int:
        text, markers = self._text, self._markers
        starts = range(self._shown, len(text)) if markers else ()
        return next((at for at in starts if any(marker.startswith(text[at:]) for marker in markers)), len(text))

    def _release(self, end: int) -> Text:
        shown, spoken = self._shown, self._spoken
        self._shown, self._spoken = end, bisect_right(self._ends, end)
        return Text(self._text[shown:end], self._tokens[spoken : self._spoken])


def _tool_calls(text: str) -> list[dict[str, Any]]:
    try:
        return [
            {
                "id": f"call_{uuid.uuid4().hex[:24]}",
                "type": "function",
                "function": {"name": str(call["name"]), "arguments": json.dumps(call.get("arguments", {}))},
            }
            for call in map(json.loads, WHOLE_CALL.findall(text))
        ]
    except (ValueError, KeyError, TypeError):
        return []
