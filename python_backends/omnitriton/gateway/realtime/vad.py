"""The input buffer, and where turns begin and end in it, by Silero's voice-activity model."""

import io
from collections import deque
from typing import NamedTuple

import numpy as np
import soundfile
import soxr

from omnitriton.gateway.errors import bad
from omnitriton.gateway.realtime.config import Detection, Format
from omnitriton.media.vad import FRAME, RATE, VoiceActivity

WINDOW_MS = 1000 * FRAME // RATE
SHORTEST_SPEECH_MS = 96  # a click is not a turn
HYSTERESIS = 0.7  # once speech has begun, this share of the threshold keeps it going
KEPT_QUIET_MS = 30_000
LONGEST_MS = 900_000
SHORTEST_PIECE_MS = 4000
LONGEST_PIECE_MS = 8000
GAP_WEIGHTS = np.array([1, 2, 3, 2, 1])  # over neighbouring windows, since a consonant's silence is brief
FAINT_SPEECH = 0.3  # a probability


class Started(NamedTuple):
    at_ms: int


class Stopped(NamedTuple):
    at_ms: int
    pcm: bytes


class Cut(NamedTuple):
    """A piece of a turn that is still going on."""

    pcm: bytes


Boundary = Started | Stopped | Cut


class Listener:
    """Owns a session's input audio and the model's state. `add` runs on a worker thread while the session awaits it,
    and the rest on the gateway's event loop.

    Times are milliseconds of audio. Windows lie on a fixed grid, so how the audio was divided changes nothing.
    """

    def __init__(self, kind: Format) -> None:
        self.format = kind
        self._bytes_a_ms = kind.rate // 500
        self._pcm = bytearray()
        self._dropped = 0  # bytes of the session that came before `_pcm`
        self._position_ms = 0  # where the next window starts
        self._speech_ms = 0  # in a row
        self._silence_ms = 0  # in a row
        self._in_turn = False
        self._voice_activity = VoiceActivity()

    @property
    def heard_ms(self) -> int:
        return self._position_ms

    @property
    def speaking(self) -> bool:
        return self._in_turn or self._speech_ms > 0

    def decoded(self, data: bytes) -> bytes:
        if not (self.format.law and data):
            return data
        raw = {"samplerate": 8000, "channels": 1, "format": "RAW", "subtype": self.format.law}
        return soundfile.read(io.BytesIO(data), dtype="int16", **raw)[0].tobytes()

    def add(self, data: bytes, detection: Detection | None) -> list[Boundary]:
        """It runs the model, so call it off the event loop."""
        data = self.decoded(data)
        if len(self._pcm) + len(data) > LONGEST_MS * self._bytes_a_ms:
            raise bad("audio", f"the buffer holds at most {LONGEST_MS // 60_000} minutes: commit it or clear it")
        self._pcm += data
        events = []
        window_bytes = WINDOW_MS * self._bytes_a_ms
        while len(window := self._slice(self._position_ms, self._position_ms + WINDOW_MS)) == window_bytes:
            self._position_ms += WINDOW_MS
            if event := self._hear(np.frombuffer(window, np.int16).astype(np.float32) / 32768, detection):
                events.append(event)
        return events

    def take(self) -> bytes:
        """Empties the buffer, and forgets any turn that had begun."""
        pcm = bytes(self._pcm[: len(self._pcm) // 2 * 2])
        self._position_ms = (self._dropped + len(self._pcm)) // self._bytes_a_ms
        self._pcm = bytearray()
        self._dropped = self._position_ms * self._bytes_a_ms
        self._in_turn = False
        self._speech_ms = 0
        return pcm

    def _hear(self, window: np.ndarray, detection: Detection | None) -> Boundary | None:
        return self._detect(self._probability(window), detection) if detection else None

    def _detect(self, probability: float, detection: Detection) -> Started | Stopped | None:
        if not self._in_turn:
            self._speech_ms = self._speech_ms + WINDOW_MS if probability >= detection.threshold else 0
            self._drop_until(self._position_ms - KEPT_QUIET_MS)
            if self._speech_ms < SHORTEST_SPEECH_MS:
                return None
            self._drop_until(self._position_ms - self._speech_ms - detection.prefix_padding_ms)
            self._in_turn = True
            self._silence_ms = 0
            return Started(self._start_ms)
        self._silence_ms = self._silence_ms + WINDOW_MS if probability < HYSTERESIS * detection.threshold else 0
        if self._silence_ms < max(detection.pause_ms, WINDOW_MS):
            return None
        self._in_turn = False
        self._speech_ms = 0
        return Stopped(self._position_ms, self._take_until(self._position_ms))

    def _probability(self, window: np.ndarray) -> float:
        frame = soxr.resample(window, self.format.rate, RATE, "QQ")[:FRAME]
        return self._voice_activity(frame[None]).item()

    @property
    def _start_ms(self) -> int:
        """Of the buffer."""
        return self._dropped // self._bytes_a_ms

    def _take_until(self, at_ms: int) -> bytes:
        pcm = self._slice(self._start_ms, at_ms)
        self._drop_until(at_ms)
        return pcm

    def _slice(self, start: int, end: int) -> bytes:
        return bytes(self._pcm[start * self._bytes_a_ms - self._dropped : end * self._bytes_a_ms - self._dropped])

    def _drop_until(self, at_ms: int) -> None:
        count = max(at_ms * self._bytes_a_ms - self._dropped, 0)
        del self._pcm[:count]
        self._dropped += count


class _Window(NamedTuple):
    end_ms: int
    probability: float
    level: float


class CaptionListener(Listener):
    """A listener that also cuts the buffer every few seconds, at the best gap, so that no caption waits for a pause.

    With `drops_silence`, a piece in which nobody speaks has no audio.
    """

    def __init__(self, kind: Format, drops_silence: bool) -> None:
        super().__init__(kind)
        self._drops_silence = drops_silence
        self._windows: deque[_Window] = deque(maxlen=LONGEST_PIECE_MS // WINDOW_MS)

    def take(self) -> bytes:
        dropped = self._is_dropped(self._position_ms)
        pcm = super().take()
        return b"" if dropped else pcm

    def _hear(self, window: np.ndarray, detection: Detection | None) -> Boundary | None:
        probability = self._probability(window)
        self._windows.append(_Window(self._position_ms, probability, float(window.std())))
        if detection and (boundary := self._detect(probability, detection)):
            return boundary
        if (self._in_turn or not detection) and self._position_ms - self._start_ms >= LONGEST_PIECE_MS:
            return Cut(self._take_until(self._best_gap_ms()))
        return None

    def _best_gap_ms(self) -> int:
        """The model knows a pause from noise, but hears speech all through a short gap. The level shows those."""
        windows = [window for window in self._windows if window.end_ms > self._start_ms + SHORTEST_PIECE_MS]
        activity = [window.level * (window.probability + 0.1) for window in windows]
        quietest = int(np.convolve(activity, GAP_WEIGHTS, "valid").argmin())
        return windows[quietest + len(GAP_WEIGHTS) // 2].end_ms - WINDOW_MS // 2

    def _take_until(self, at_ms: int) -> bytes:
        dropped = self._is_dropped(at_ms)
        pcm = super()._take_until(at_ms)
        return b"" if dropped else pcm

    def _is_dropped(self, until_ms: int) -> bool:
        heard = (window.probability for window in self._windows if self._start_ms < window.end_ms <= until_ms)
        return self._drops_silence and max(heard, default=0) < FAINT_SPEECH
