"""The cascade's code2wav stage: a Piper voice's latent frames to samples, in chunks with no seam."""

from collections import deque
from typing import Any

import numpy as np
import soxr

from omnitriton.families.cascade import graphs
from omnitriton.families.cascade.voices import Voice
from omnitriton.families.output import Output
from omnitriton.messages import Body, Close, Decoding, Frames, Open
from omnitriton.topology import SAMPLE_RATE
from omnitriton.worker import Job, Port, Worker

CONTEXT = 14  # latent frames on each side of a chunk: the decoder's whole reach
SMALLEST, LARGEST = 32, 256  # latent frames in a chunk


def decode(session: Any, latents: np.ndarray, start: int, end: int) -> np.ndarray:
    """The samples of `latents[start:end]`, as they are in the whole clause."""
    low = max(0, start - CONTEXT)
    samples = session.run(None, {session.get_inputs()[0].name: latents[low : end + CONTEXT].T[None]})[0].ravel()
    return samples[(start - low) * graphs.HOP : (end - low) * graphs.HOP]


class PiperVocoder(Worker):
    """A step is one chunk, for the listener who will run dry soonest."""

    def __init__(self, voices: dict[str, Voice]) -> None:
        self._voices, self._sessions = voices, {name: graphs.back_half(voice) for name, voice in voices.items()}
        self.jobs: list[_Voicing] = []

    def open(self, port: Port, opening: Open) -> Job:
        if not isinstance(opening, Decoding):
            raise self.refusal()
        self.jobs.append(
            _Voicing(self, port, self._sessions[opening.voice], self._voices[opening.voice].rate, opening.speed)
        )
        return self.jobs[-1]

    def step(self) -> bool:
        job = min((job for job in self.jobs if job.clauses), key=lambda job: job.output.playback.lead, default=None)
        if job:
            with job.port.guard():
                job.advance()
        return job is not None


class _Voicing(Job):
    def __init__(self, worker: PiperVocoder, port: Port, session: Any, rate: int, speed: float) -> None:
        self.port, self.output = port, Output(port, speed)
        self.clauses: deque[np.ndarray] = deque()
        self._worker, self._session, self._rate = worker, session, rate
        self._resampler = soxr.ResampleStream(rate, SAMPLE_RATE, 1)
        self._at, self._closed = 0, False

    def feed(self, body: Body) -> None:
        if isinstance(body, Frames):
            self.clauses.append(np.frombuffer(body.frames.data, np.float32).reshape(body.frames.shape))
        elif isinstance(body, Close):
            self._closed = True
            self._finish_if_done()

    def advance(self) -> None:
        size = min(max(int(self.output.playback.lead * self._rate / graphs.HOP), SMALLEST), LARGEST)
        self._send(decode(self._session, self.clauses[0], self._at, self._at + size))
        self._at += size
        if self._at >= len(self.clauses[0]):
            self.clauses.popleft()
            self._at = 0
            self.port.acknowledge()
            self._finish_if_done()

    def release(self) -> None:
        self._worker.jobs.remove(self)

    def _send(self, samples: np.ndarray, last: bool = False) -> None:
        resampled = self._resampler.resample_chunk(samples, last)
        self.output.send((resampled.clip(-1, 1) * 32767).round().astype(np.int16).tobytes())

    def _finish_if_done(self) -> None:
        if self._closed and not self.clauses:
            self._send(np.empty(0, np.float32), last=True)
            self.output.finish()
