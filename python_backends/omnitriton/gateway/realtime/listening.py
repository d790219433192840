"""The input buffer, and where turns begin and end in it, by Silero's voice-activity model."""

import io
from functools import cache
from importlib.metadata import distribution
from typing import Any, NamedTuple

import numpy as np
import soundfile
import soxr

from omnitriton.gateway.errors import bad
from omnitriton.gateway.realtime.config import Detection, Format

RATE, WINDOW, CONTEXT, WINDOW_MS = 16_000, 512, 64, 32  # the model hears a window, and the end of the one before
SHORTEST_SPEECH_MS = 96  # a click is not a turn
SLACK = 0.7  # once speech has begun, this share of the threshold keeps it going
KEPT_QUIET_MS, LONGEST_MS = 30_000, 900_000


class Started(NamedTuple):
    at_ms: int


class Stopped(NamedTuple):
    at_ms: int
    pcm: bytes


@cache
def load_model() -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    # Found by path, since importing the package would import torch.
    graph = distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
    return onnxruntime.InferenceSession(str(graph), options, providers=["CPUExecutionProvider"])


class Listener:
    """Times are milliseconds of audio. Windows lie on a fixed grid, so how the audio was divided changes nothing."""

    def __init__(self, kind: Format) -> None:
        self.format, self._bytes_a_ms = kind, kind.rate // 500
        self._pcm, self._dropped = bytearray(), 0  # from that many bytes into the session
        self._judged = self._spoken = self._quiet = 0  # up to when; for how long in a row; for how long in a row
        self._start: int | None = None
        self._state, self._context = np.zeros((2, 1, 128), np.float32), np.zeros(CONTEXT, np.float32)

    def decoded(self, data: bytes) -> bytes:
        if not (self.format.law and data):
            return data
        raw = {"samplerate": 8000, "channels": 1, "format": "RAW", "subtype": self.format.law}
        return soundfile.read(io.BytesIO(data), dtype="int16", **raw)[0].tobytes()

    def add(self, data: bytes, detection: Detection | None) -> list[Started | Stopped]:
        """It runs the model, so call it off the event loop."""
        data = self.decoded(data)
        if len(self._pcm) + len(data) > LONGEST_MS * self._bytes_a_ms:
            raise bad("audio", f"the buffer holds at most {LONGEST_MS // 60_000} minutes: commit it or clear it")
        self._pcm += data
        events = []
        while len(window := self._slice(self._judged, self._judged + WINDOW_MS)) == WINDOW_MS * self._bytes_a_ms:
            self._judged += WINDOW_MS
            if detection and (event := self._judge(self._probability(window), detection)):
                events.append(event)
        return events

    def take(self) -> bytes:
        """Empties the buffer, and forgets any turn that had begun."""
        pcm = bytes(self._pcm[: len(self._pcm) // 2 * 2])
        self._judged = (self._dropped + len(self._pcm)) // self._bytes_a_ms
        self._pcm, self._dropped = bytearray(), self._judged * self._bytes_a_ms
        self._start, self._spoken = None, 0
        return pcm

    def _judge(self, probability: float, detection: Detection) -> Started | Stopped | None:
        if self._start is None:
            self._spoken = self._spoken + WINDOW_MS if probability >= detection.threshold else 0
            self._drop_until(self._judged - KEPT_QUIET_MS)
            if self._spoken < SHORTEST_SPEECH_MS:
                return None
            self._drop_until(self._judged - self._spoken - detection.prefix_padding_ms)
            self._start, self._quiet = self._dropped // self._bytes_a_ms, 0
            return Started(self._start)
        self._quiet = self._quiet + WINDOW_MS if probability < SLACK * detection.threshold else 0
        if self._quiet < max(detection.pause_ms, WINDOW_MS):
            return None
        stopped = Stopped(self._judged, self._slice(self._start, self._judged))
        self._drop_until(self._judged)
        self._start, self._spoken = None, 0
        return stopped

    def _probability(self, window: bytes) -> float:
        samples = np.frombuffer(window, np.int16).astype(np.float32) / 32768
        heard = np.concatenate([self._context, soxr.resample(samples, self.format.rate, RATE, "QQ")[:WINDOW]])
        inputs = {"input": heard[None], "state": self._state, "sr": np.array(RATE, np.int64)}
        (probability, self._state), self._context = load_model().run(None, inputs), heard[-CONTEXT:]
        return probability.item()

    def _slice(self, start: int, end: int) -> bytes:
        return bytes(self._pcm[start * self._bytes_a_ms - self._dropped : end * self._bytes_a_ms - self._dropped])

    def _drop_until(self, at_ms: int) -> None:
        count = max(at_ms * self._bytes_a_ms - self._dropped, 0)
        del self._pcm[:count]
        self._dropped += count
