"""What the SDK gives back."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import soundfile

from omnitriton.topology import SAMPLE_RATE


class OmnitritonError(Exception):
    """The server refused or failed a request, or could not be reached."""


class Unreachable(OmnitritonError):
    """No connection, or one that was lost."""


@dataclass(frozen=True, eq=False)
class Chunk:
    """A piece of a reply, or a whole one. Only the last has a `finish_reason` and the token counts."""

    text: str = ""
    audio: npt.NDArray[np.int16] = field(default_factory=lambda: np.empty(0, np.int16))  # mono, at SAMPLE_RATE
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: str | None = None
    num_input_tokens: int = 0
    num_output_tokens: int = 0
    progress: float | None = None  # through a long text, from 0 to 1

    @classmethod
    def join(cls, chunks: Iterable["Chunk"]) -> "Chunk":
        pieces = [cls(), *chunks]
        text, audio = "".join(piece.text for piece in pieces), np.concatenate([piece.audio for piece in pieces])
        last = pieces[-1]
        return cls(text, audio, last.tool_calls, last.finish_reason, last.num_input_tokens, last.num_output_tokens)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the audio in the format that the extension names: .wav, .flac, .ogg or .mp3."""
        with sound_writer(path) as write:
            write(self.audio)


@contextmanager
def sound_writer(path: str | os.PathLike[str]) -> Iterator[Callable[[npt.NDArray[np.int16]], None]]:
    with Path(path).open("wb") as file, soundfile.SoundFile(file, "w", SAMPLE_RATE, 1) as sound:

        def write(samples: npt.NDArray[np.int16]) -> None:
            for at in range(0, len(samples), SAMPLE_RATE):  # libsndfile's Vorbis encoder crashes on long writes
                sound.write(samples[at : at + SAMPLE_RATE])

        yield write
