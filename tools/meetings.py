"""Synthesised recordings whose words and times are known: Piper voices take turns, with pauses, over noise."""

import random
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import soxr

from omnitriton.families.piper import code2wav, onnx_graphs
from omnitriton.families.piper.talker import Speaker
from omnitriton.families.piper.voices import find_voice
from tools.sentences import sentence

RATE = 16_000
VOICES = ("en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high")
AUDIBLE = 0.02  # of a sentence's peak: it starts and ends where it passes this
LEVELS = (0.1, 0.7)  # a sentence's peak
HISS = 0.003
PAUSES = ((0.3, 1.0), (1.0, 4.0), (4.0, 33.0))  # seconds
PAUSE_ODDS = (0.65, 0.28, 0.07)


class Said(NamedTuple):
    text: str
    start: float
    end: float


class Meeting(NamedTuple):
    samples: np.ndarray
    sentences: list[Said]

    @property
    def text(self) -> str:
        return " ".join(said.text for said in self.sentences)


def spoken(text: str, voice: str = VOICES[0]) -> np.ndarray:
    speaker, vocoder = _load(voice)
    latents = speaker.latents(speaker.phonemes(text), np.random.default_rng(0), 1)
    return soxr.resample(code2wav.decode(vocoder, latents, 0, len(latents)), speaker.voice.rate, RATE)


def meeting(seconds: float, seed: int, voices: Sequence[str] = VOICES) -> Meeting:
    """About that long. Hiss and hum run all through it, and each long pause has a rumble and some knocks."""
    rng = random.Random(seed)
    noise = np.random.default_rng(seed)
    pieces = []
    sentences = []
    at = 0
    while at < seconds * RATE:
        pause = _pause(rng.uniform(*rng.choices(PAUSES, PAUSE_ODDS)[0]), noise)
        text = sentence(rng)
        speech = spoken(text, rng.choice(voices))
        speech /= np.abs(speech).max()
        audible = np.flatnonzero(np.abs(speech) > AUDIBLE) + at + len(pause)
        sentences.append(Said(text, audible[0] / RATE, audible[-1] / RATE))
        pieces += [pause, speech * rng.uniform(*LEVELS)]
        at += len(pause) + len(speech)
    hum = HISS * np.sin(np.arange(at) * (2 * np.pi * 50 / RATE))
    return Meeting((np.concatenate(pieces) + hum + noise.normal(0, HISS, at)).astype(np.float32), sentences)


def _pause(seconds: float, noise: np.random.Generator) -> np.ndarray:
    count = int(seconds * RATE)
    if seconds < PAUSES[-1][0]:
        return np.zeros(count)
    samples = np.convolve(noise.normal(0, 0.01, count), np.hanning(40), "same") * np.hanning(count)
    knock = noise.normal(0, 0.2, RATE // 10) * np.exp(-np.arange(RATE // 10) / 200)
    for start in noise.integers(RATE, count - RATE, 3):
        samples[start : start + len(knock)] += knock
    return samples


@cache
def _load(name: str) -> tuple[Speaker, Any]:
    voice = find_voice(name)
    return Speaker(voice), onnx_graphs.back_half(voice)
