"""One request of a benchmark, and what comes back, whichever way it travels."""

import base64
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

Task = Literal["chat", "text", "speech", "transcribe"]
Detail = Literal["auto", "low", "high"]
Message = dict[str, Any]  # in OpenAI's form


@dataclass
class Request:
    task: Task
    parameters: dict[str, Any]  # sampling parameters
    text: str | None = None
    audio: bytes | None = None  # a WAV file
    audio_seconds: float = 0.0
    image: bytes | None = None  # a JPEG file
    detail: Detail | None = None
    ref_audio: bytes | None = None  # a WAV file
    ref_text: str | None = None
    history: list[Message] | None = None  # the earlier turns, in a conversation

    @property
    def messages(self) -> list[Message]:
        return [*(self.history or ()), self._message]

    @cached_property
    def _message(self) -> Message:
        parts: list[dict[str, Any]] = []
        if self.image:
            image_url = {"url": data_url("image/jpeg", self.image)}
            if self.detail:
                image_url["detail"] = self.detail
            parts.append({"type": "image_url", "image_url": image_url})
        if self.audio:
            input_audio = {"data": base64.b64encode(self.audio).decode(), "format": "wav"}
            parts.append({"type": "input_audio", "input_audio": input_audio})
        if not parts:
            return {"role": "user", "content": self.text}
        if self.text:
            parts.append({"type": "text", "text": self.text})
        return {"role": "user", "content": parts}


class Arrival(NamedTuple):
    text: str = ""
    audio: float = 0.0  # seconds
    tokens: tuple[int, int] | None = None  # in and out


Caller = Callable[[Request], AsyncIterator[Arrival]]


def data_url(media_type: str, file: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"
