"""The usual question, a plain 16-bit WAV, read in place. FFmpeg takes milliseconds to open one."""

import io
import wave
from typing import NamedTuple

import numpy as np

HEADER_BYTES = 8192  # `wave` walks the chunks in Python, so it is shown no more


class Pcm(NamedTuple):
    samples: np.ndarray  # [count, channels], int16
    rate: int


def plain_wav(data: bytes) -> Pcm | None:
    """None unless `wave` takes it for 16-bit samples that run to the file's end."""
    header = io.BytesIO(data[:HEADER_BYTES])
    try:
        with wave.open(header) as wav:
            stated = wav.getparams()
    except (wave.Error, EOFError, RuntimeError):  # the last is for a chunk that overruns the file
        return None
    start = header.tell()
    count = (len(data) - start) // (2 * stated.nchannels)
    if stated.sampwidth != 2 or not stated.framerate or stated.nframes < count:
        return None
    samples = np.frombuffer(data, "<i2", count * stated.nchannels, start)
    return Pcm(samples.reshape(count, stated.nchannels), stated.framerate)
