"""Who is to speak, by a request's own words: a name, a clip or an embedding."""

from typing import Annotated, Protocol

import msgspec
import torch
from torch import Tensor

from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Speech

Embedding = list[Annotated[float, msgspec.Meta(ge=-1e4, le=1e4)]]


class Voices(Protocol):
    presets: list[str]

    def resolve(self, voice: str | None, language: str | None = None) -> str: ...


def named_voice(speech: Speech, voices: Voices, language: str | None = None) -> tuple[str, bool]:
    """The voice's name, or none if the request brings its own; and whether there is a clip to clone."""
    if speech.ref_text and not speech.ref_audio:
        raise RequestError("ref_text", "it is the transcript of ref_audio, which is missing")
    if speech.ref_audio and speech.speaker_embedding:
        raise RequestError("speaker_embedding", "send either this or ref_audio, not both")
    if speech.ref_audio or speech.speaker_embedding:  # which wins over a name sent beside it
        return "", bool(speech.ref_audio)
    voice = voices.resolve(speech.voice, language)
    return voice, voice not in voices.presets


def read_embedding(text: str, width: int) -> Tensor:
    try:
        numbers = msgspec.json.decode(text, type=Embedding)
    except msgspec.DecodeError as error:
        raise RequestError("speaker_embedding", f"expected a JSON list of numbers: {error}") from None
    if len(numbers) != width:
        raise RequestError("speaker_embedding", f"expected {width} numbers, not {len(numbers)}")
    return torch.tensor(numbers)
