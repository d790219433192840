"""What the SDK gives back."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import soundfile

from omnitriton.protocol.topology import SAMPLE_RATE
from omnitriton.protocol.transcripts import Segment

BUSY = "the server is busy"  # how the text of every refusal for overload starts
OPUS_RATES = (8000, 16_000, 24_000, 48_000)


class OmnitritonError(Exception):
    """The server refused or failed a request, or could not be reached."""


class Unreachable(OmnitritonError):
    """No connection, or one that was lost."""


@dataclass(frozen=True, eq=False)
class Chunk:
    """A piece of a reply, or a whole one. Only the last has a `finish_reason` and the token counts."""

    text: str = ""
    audio: npt.NDArray[np.int16] = field(default_factory=lambda: np.empty(0, np.int16))  # mono, at `sample_rate`
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: str | None = None
    num_input_tokens: int = 0
    num_output_tokens: int = 0
    progress: float | None = None  # through a long text or the denoising steps, from 0 to 1
    images: list[bytes] = field(default_factory=list)  # PNG files
    video: bytes = b""  # an MP4 file
    error: str | None = None  # only in `Omni`'s results; everything else raises
    segments: list[Segment] = field(default_factory=list)  # of a transcript, if `timestamps` asks for them
    language: str | None = None  # of a recording, as a code such as "en". Like the next, only in the last chunk
    duration: float | None = None  # of a recording, in seconds
    logprobs: list[dict[str, Any]] = field(default_factory=list)  # of `text`'s tokens, as OpenAI's `logprobs.content`
    sample_rate: int = SAMPLE_RATE  # unless the request names another

    @classmethod
    def join(cls, chunks: Iterable["Chunk"]) -> "Chunk":
        pieces = [cls(), *chunks]
        text = "".join(piece.text for piece in pieces)
        audio = np.concatenate([piece.audio for piece in pieces])
        segments = [segment for piece in pieces for segment in piece.segments]
        logprobs = [token for piece in pieces for token in piece.logprobs]
        return replace(pieces[-1], text=text, audio=audio, segments=segments, logprobs=logprobs, progress=None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the video, the first image, or the audio as the name says: .wav, .flac, .ogg, .opus or .mp3."""
        if self.error:
            raise OmnitritonError(f"there is nothing to save: {self.error}")
        if self.video or self.images:
            Path(path).write_bytes(self.video or self.images[0])
            return
        with sound_writer(path, self.sample_rate) as write:
            write(self.audio)


@contextmanager
def sound_writer(path: str | os.PathLike[str], rate: int) -> Iterator[Callable[[npt.NDArray[np.int16]], None]]:
    codec = {"format": "OGG", "subtype": "OPUS"} if Path(path).suffix.lower() == ".opus" else {}
    if codec and rate not in OPUS_RATES:
        raise OmnitritonError(f"an Opus file cannot be at {rate} Hz: ask for a sample_rate of 24000 or 48000")
    with Path(path).open("wb") as file, soundfile.SoundFile(file, "w", rate, 1, **codec) as sound:

        def write(samples: npt.NDArray[np.int16]) -> None:
            for at in range(0, len(samples), SAMPLE_RATE):  # libsndfile's Vorbis encoder crashes on long writes
                sound.write(samples[at : at + SAMPLE_RATE])

        yield write
