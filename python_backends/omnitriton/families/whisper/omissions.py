"""Whisper now and then jumps over a sentence, and is sure of what it does write. Its attention shows the jump."""

import numpy as np

from omnitriton.families.whisper.alignment import token_starts
from omnitriton.families.whisper.windows import PAUSE, SpeechWindow
from omnitriton.media.vad import FRAME, RATE

SHORTEST_WINDOW = 8.0  # seconds. One with a sentence or two is not checked, so a spoken question is no slower
# Frames:
LONGEST_TOKEN = round(1.5 * RATE / FRAME)  # of speech. A token that was really said takes up to a second
SHORTEST_PIECE = 2 * RATE // FRAME
REACH = RATE // FRAME  # within which a pause is looked for


def cuts_around_omissions(window: SpeechWindow, affinities: np.ndarray) -> list[int]:
    """The frames at which to cut the window, so that each stretch of speech that got no words is a piece."""
    count = len(window.frames)
    edges = np.append(token_starts(affinities) * RATE // FRAME, count).astype(int)
    spoken = np.append(0, np.cumsum(window.is_speech))[edges]
    covers_omission = np.diff(spoken) > LONGEST_TOKEN
    cuts = [0]
    for edge in edges[np.diff(covers_omission, prepend=False, append=False)]:
        if cuts[-1] + SHORTEST_PIECE <= edge <= count - SHORTEST_PIECE:
            cuts.append(_pause_near(window, edge))
    return cuts[1:]


def _pause_near(window: SpeechWindow, frame: int) -> int:
    first = frame - REACH - len(PAUSE) // 2
    samples = window.samples[first * FRAME :][: (2 * REACH + len(PAUSE)) * FRAME]
    loudness = samples.reshape(-1, FRAME).std(1)
    return int(frame - REACH + np.convolve(loudness, PAUSE, "valid").argmin())
