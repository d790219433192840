"""Keeps a recording's speech with a margin round it, and leaves out the middle of every long pause."""

from collections import deque
from typing import NamedTuple

import numpy as np

# Probabilities of speech:
ONSET = 0.5
OFFSET = 0.35  # once it has begun
# Frames of 32 ms:
SHORTEST_SPEECH = 4  # less is a click
MARGIN = 12
LONGEST_PAUSE = 48  # that is kept whole, in case a quiet word lies in it


class Frame(NamedTuple):
    number: int  # in the recording
    samples: np.ndarray
    activity: float  # low where it is both quiet and unlike speech
    is_speech: bool


class SpeechFilter:
    """Owns the frames that have come since the latest speech. One thread at a time may call it."""

    def __init__(self) -> None:
        self._held: deque[Frame] = deque()
        self._follows_speech = False  # nothing has been left out since the latest speech
        self._count = 0
        self._run = 0  # frames of speech in a row

    def add(self, frames: list[np.ndarray], probabilities: np.ndarray, loudness: np.ndarray) -> list[Frame]:
        """The frames that are now known to be kept."""
        kept: list[Frame] = []
        activities = loudness * (0.1 + probabilities)
        for samples, probability, activity in zip(frames, probabilities.tolist(), activities.tolist(), strict=True):
            is_speech = probability >= (OFFSET if self._run else ONSET)
            self._run = self._run + 1 if is_speech else 0
            self._held.append(Frame(self._count, samples, activity, is_speech))
            self._count += 1
            kept += self._release()
        return kept

    def finish(self) -> list[Frame]:
        margin = list(self._held)[:MARGIN] if self._follows_speech else []
        self._follows_speech = False
        return margin

    def _release(self) -> list[Frame]:
        if self._run >= SHORTEST_SPEECH:
            released = list(self._held)
            self._held.clear()
            self._follows_speech = True
            return released
        released = self.finish() if len(self._held) > LONGEST_PAUSE else []
        while not self._follows_speech and len(self._held) > MARGIN + self._run:
            self._held.popleft()
        return released
