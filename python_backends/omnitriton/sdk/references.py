"""A conversation is sent whole with every turn. Files that this client has sent before go as their digests."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

REFERENCE = "sha256:"
REMEMBERED = 4096  # files
SMALLEST = 4096  # characters
KEYS = {"input_audio": "data", "audio_url": "url", "image_url": "url", "video_url": "url"}


class References:
    """Owns the digests of the files that one client has sent, and any thread may use it. What is not as OpenAI has it
    is left for the server to refuse.
    """

    def __init__(self) -> None:
        self._sent: OrderedDict[tuple[int, int], str] = OrderedDict()
        self._lock = threading.Lock()

    def shorten(self, messages: Sequence[Any]) -> list[Any] | None:
        """None if it has no file that was sent before. Its own are remembered from now on."""
        if not isinstance(messages, list | tuple):
            return None
        short = [self._message(message) for message in messages]
        return None if short == list(messages) else short

    def _message(self, message: Any) -> Any:
        if not isinstance(message, Mapping) or not isinstance(message.get("content"), list):
            return message
        return {**message, "content": [self._part(part) for part in message["content"]]}

    def _part(self, part: Any) -> Any:
        if not isinstance(part, Mapping) or not isinstance(kind := part.get("type"), str) or kind not in KEYS:
            return part
        if isinstance(given := part.get(kind), Mapping) and KEYS[kind] in given:
            return {**part, kind: {**given, KEYS[kind]: self._file(given[KEYS[kind]])}}
        return {**part, kind: self._file(given)} if isinstance(given, str) else part

    def _file(self, value: Any) -> Any:
        if not isinstance(value, str) or len(value) < SMALLEST or not value.isascii():
            return value
        key = len(value), hash(value)  # a string keeps its hash, so a history that is sent again is not read again
        with self._lock:
            if key in self._sent:
                self._sent.move_to_end(key)
                return self._sent[key]
        reference = REFERENCE + hashlib.sha256(value.encode()).hexdigest()
        with self._lock:
            self._sent[key] = reference
            if len(self._sent) > REMEMBERED:
                self._sent.popitem(last=False)
        return value
