"""The cascade's code2wav stage: a Piper voice's latent frames to samples, in chunks with no seam."""

from collections import deque
from typing import Any

import numpy as np

from omnitriton.families.piper import Piper, onnx_graphs
from omnitriton.protocol.messages import Array, Code2WavRequest
from omnitriton.stages.code2wav.worker import Code2WavJob, Code2WavWorker
from omnitriton.stages.context import StageContext
from omnitriton.stages.worker import Port

CONTEXT = 14  # latent frames on each side of a chunk: the decoder's whole reach
SMALLEST = 32  # latent frames in a chunk, like the next
LARGEST = 256


def decode(session: Any, latents: np.ndarray, start: int, end: int) -> np.ndarray:
    """The samples of `latents[start:end]`, as they are in the whole clause."""
    low = max(0, start - CONTEXT)
    samples = session.run(None, {session.get_inputs()[0].name: latents[low : end + CONTEXT].T[None]})[0].ravel()
    return samples[(start - low) * onnx_graphs.HOP : (end - low) * onnx_graphs.HOP]


class PiperVocoder(Code2WavWorker["_PiperVocoderJob"]):
    """A step is one chunk, for the listener who will run dry soonest."""

    def __init__(self, context: StageContext[Piper]) -> None:
        super().__init__()
        voices = context.family.files
        self._voices = voices
        self._sessions = {name: onnx_graphs.back_half(voice) for name, voice in voices.items()}

    def new_job(self, port: Port, opening: Code2WavRequest) -> "_PiperVocoderJob":
        return _PiperVocoderJob(self, port, opening, self._sessions[opening.voice], self._voices[opening.voice].rate)

    def step(self) -> bool:
        job = min((job for job in self.jobs if job.clauses), key=lambda job: job.output.playback.rank, default=None)
        if job:
            with job.port.guard():
                job.advance()
        return job is not None


class _PiperVocoderJob(Code2WavJob):
    def __init__(self, worker: PiperVocoder, port: Port, opening: Code2WavRequest, session: Any, rate: int) -> None:
        super().__init__(worker, port, opening, rate)
        self.clauses: deque[np.ndarray] = deque()
        self._session = session
        self._decoded = 0
        self._at = 0
        self._latents = 0

    @property
    def length(self) -> int:
        return self._latents * onnx_graphs.HOP

    @property
    def drained(self) -> bool:
        return not self.clauses

    def add_frames(self, frames: Array) -> None:
        self.clauses.append(np.frombuffer(frames.data, np.float32).reshape(frames.shape))
        self._latents += frames.shape[0]

    def advance(self) -> None:
        """A chunk is half of what came before it. Its size changes the samples' rounding, so load must not set it."""
        size = min(max(self._decoded // 2, SMALLEST), LARGEST, len(self.clauses[0]) - self._at)
        self._decoded += size
        self.output.send_floats(decode(self._session, self.clauses[0], self._at, self._at + size))
        self._at += size
        if self._at >= len(self.clauses[0]):
            self.clauses.popleft()
            self._at = 0
            self.port.acknowledge()
            self.finish_if_done()
