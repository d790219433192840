"""The last step of every code2wav: samples get their pauses and the callers' rate and speed, and go to the front."""

from collections import deque

import numpy as np

from omnitriton.media.tempo import Tempo
from omnitriton.protocol.lazy import lazy
from omnitriton.protocol.messages import Audio
from omnitriton.protocol.topology import SAMPLE_RATE
from omnitriton.stages.code2wav.silence import LeadingSilence
from omnitriton.stages.playback import Playback
from omnitriton.stages.worker import Port

soxr = lazy("soxr")

FULL_SCALE = 32767
SILENCE = 0.2  # seconds, for text with nothing in it to say: some clients fail on no audio at all


class Output:
    """Owns one stream's pauses, resampler, tempo and playback clock, on the engine thread.

    It is given samples at `sample_rate`, and sends them at the port's.
    """

    def __init__(self, port: Port, speed: float, sample_rate: int = SAMPLE_RATE, trim_silence: bool = False) -> None:
        self.playback = Playback(speed, port.background)
        self._port = port
        self._sample_rate = sample_rate
        self._leading_silence = LeadingSilence(sample_rate) if trim_silence else None
        wanted = port.sample_rate
        self._resampler = None if sample_rate == wanted else soxr.ResampleStream(sample_rate, wanted, 1)
        self._tempo = None if speed == 1 else Tempo(speed, wanted)
        self._pauses: deque[tuple[int, float]] = deque()
        self._position = 0  # samples that it has been given

    def send(self, pcm: bytes) -> None:
        """16-bit samples."""
        self._edit(np.frombuffer(pcm, np.int16))

    def send_floats(self, samples: np.ndarray, last: bool = False) -> None:
        """float32 samples, from -1 to 1."""
        self._edit(samples)
        if last:
            self._flush_resampler()

    def pause(self, position: int, seconds: float) -> None:
        """Silence, once it has been given `position` samples."""
        self._pauses.append((position, seconds))
        self._edit(np.empty(0, np.int16))

    def finish(self) -> None:
        while self._pauses:  # a codec may keep its very last samples
            self._play_pause()
        self._flush_resampler()
        if not self.playback.started:
            self._reply(bytes(2 * round(SILENCE * self._port.sample_rate)))
        elif self._tempo:
            self._reply(self._tempo.flush())
        self._port.finish()

    def _edit(self, samples: np.ndarray) -> None:
        while self._pauses and (before := self._pauses[0][0] - self._position) <= len(samples):
            speech, samples = np.split(samples, [max(0, before)])
            self._play_speech(speech)
            self._play_pause()
        self._play_speech(samples)

    def _play_speech(self, samples: np.ndarray) -> None:
        self._position += len(samples)
        if len(samples):
            self._convert(self._leading_silence.trim(samples) if self._leading_silence else samples)

    def _play_pause(self) -> None:
        _, seconds = self._pauses.popleft()
        self._convert(np.zeros(round(seconds * self._sample_rate), np.int16))

    def _flush_resampler(self) -> None:
        if self._resampler:
            self._convert(np.empty(0, np.float32), last=True)

    def _convert(self, samples: np.ndarray, last: bool = False) -> None:
        if self._resampler:
            floats = samples / np.float32(FULL_SCALE) if samples.dtype == np.int16 else samples
            samples = self._resampler.resample_chunk(floats, last)
        if samples.dtype != np.int16:
            samples = (samples.clip(-1, 1) * FULL_SCALE).round().astype(np.int16)
        if len(samples):
            self.playback.add(len(samples) / self._port.sample_rate)
            self._reply(self._tempo.push(samples.tobytes()) if self._tempo else samples.tobytes())

    def _reply(self, pcm: bytes) -> None:
        if pcm:
            self._port.reply(Audio(pcm))
