"""Silero's voice-activity model: how likely each 32 ms of a recording is to be speech."""

from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from omnitriton.protocol.lazy import lazy

onnxruntime = lazy("onnxruntime")
rearranged_graph = lazy("omnitriton.media.vad_graph:rearranged_graph")

RATE = 16_000
FRAME = 512  # samples that the model judges at a time
CONTEXT = 64  # samples of the frame before, which it hears too
USUAL_PEAK = 0.5
MOST_GAIN = 50  # 34 dB
LEVEL_FRAMES = 16  # on each side of a frame, whose peak sets its gain


@cache
def load_model() -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    graph = rearranged_graph().SerializeToString()
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


class VoiceActivity:
    """Owns the model's state for one stream. One thread at a time may call it."""

    def __init__(self) -> None:
        self._state = dict.fromkeys("hc", np.zeros((1, 1, 128), np.float32))
        self._context = np.zeros(CONTEXT, np.float32)

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        """From the stream's next float32 [frames, FRAME], the probability of speech in each."""
        contexts = np.vstack([self._context, frames[:-1, -CONTEXT:]])
        inputs = {"input": np.hstack([contexts, frames]), **self._state}
        probabilities, hidden, cell = load_model().run(None, inputs)
        self._state = {"h": hidden, "c": cell}
        self._context = frames[-1, -CONTEXT:]
        return probabilities


def levelled(frames: np.ndarray) -> np.ndarray:
    """Each stretch at a usual loudness. The model passes over a voice that is 40 dB quieter, and Whisper does not."""
    peaks = np.pad(np.abs(frames).max(1), LEVEL_FRAMES)
    nearby = sliding_window_view(peaks, 2 * LEVEL_FRAMES + 1).max(1)
    return frames * (USUAL_PEAK / np.maximum(nearby, USUAL_PEAK / MOST_GAIN))[:, None]
