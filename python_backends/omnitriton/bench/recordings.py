"""Recordings of scraps of speech, which a voice-activity filter keeps. No two are alike, nor any stretches of one."""

import io
import random
import wave
from functools import cache
from pathlib import Path

import numpy as np
import numpy.typing as npt
import soundfile

PHRASE_SECONDS = (1.5, 4.0)
PAUSE_SECONDS = (0.2, 0.5)
PHRASE_PEAK = (6000, 16000)  # of 32,767
PAUSE_PEAK = (10, 30)
VOICE = Path(__file__).with_name("voice.opus")  # by Piper's ljspeech voice, whose data is in the public domain


def recording(seconds: float, rate: int, rng: random.Random) -> bytes:
    """A 16-bit mono WAV file. Each phrase and pause is cut from one voice, at a random place and loudness."""
    voice = _voice(rate)
    samples = np.empty(round(seconds * rate), np.int16)
    at = 0
    while at < len(samples):
        for lengths, peaks in ((PHRASE_SECONDS, PHRASE_PEAK), (PAUSE_SECONDS, PAUSE_PEAK)):
            stretch = samples[at : at + round(rng.uniform(*lengths) * rate)]
            offset = rng.randrange(len(voice) - len(stretch))
            stretch[:] = voice[offset : offset + len(stretch)] * rng.uniform(*peaks)
            at += len(stretch)
    return wav(samples, rate)


def wav(samples: npt.NDArray[np.int16], rate: int) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setnchannels(1)
        sound.setsampwidth(2)
        sound.setframerate(rate)
        sound.writeframes(samples.data)
    return file.getvalue()


@cache
def _voice(rate: int) -> npt.NDArray[np.float32]:
    """Its peak is 1."""
    voice, own_rate = soundfile.read(VOICE)
    voice = np.interp(np.arange(0, len(voice) - 1, own_rate / rate), np.arange(len(voice)), voice)
    return (voice / np.abs(voice).max()).astype(np.float32)
