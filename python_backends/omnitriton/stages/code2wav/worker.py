"""What every code2wav stage does with a stream: it takes frames, sends PCM, and ends when both have run out."""

from typing import Generic, TypeVar

import numpy as np

from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Array, Body, Close, Code2WavRequest, Frames, Open, Silence
from omnitriton.stages.code2wav.output import Output
from omnitriton.stages.worker import Job, Port, Worker


class Code2WavJob(Job):
    """Owns a stream's `output`. Its worker's `jobs` hold it from its opening to its release."""

    def __init__(self, worker: "Code2WavWorker", port: Port, opening: Code2WavRequest, sample_rate: int) -> None:
        self.port = port
        self.output = Output(port, opening.speed, sample_rate, opening.trim_silence)
        self.closed = False
        self._jobs = worker.jobs

    def add_frames(self, frames: Array) -> None:
        raise NotImplementedError

    @property
    def length(self) -> int:
        """How many samples all the frames that have come will make."""
        raise NotImplementedError

    @property
    def drained(self) -> bool:
        """Whether all the frames that have come have been played."""
        raise NotImplementedError

    def feed(self, body: Body) -> None:
        if isinstance(body, Frames):
            self.add_frames(body.frames)
        elif isinstance(body, Silence):
            self.output.pause(self.length, body.seconds)
        elif isinstance(body, Close):
            self.closed = True
            self.finish_if_done()

    def finish_if_done(self) -> None:
        if self.closed and self.drained:
            self.output.finish()

    def release(self) -> None:
        self._jobs.remove(self)


J = TypeVar("J", bound=Code2WavJob)


class Code2WavWorker(Worker, Generic[J]):
    def __init__(self) -> None:
        self.jobs: list[J] = []

    def new_job(self, port: Port, opening: Code2WavRequest) -> J:
        raise NotImplementedError

    def open(self, port: Port, opening: Open) -> Job:
        if not isinstance(opening, Code2WavRequest):
            raise self.refusal()
        self.jobs.append(self.new_job(port, opening))
        return self.jobs[-1]


def read_codes(frames: Array, codebook: int | list[int]) -> np.ndarray:
    """They are flat, unless each group's codebook has its own size."""
    codes = np.frombuffer(frames.data, np.int16).reshape(-1, *np.shape(codebook))
    if ((codes < 0) | (codes >= codebook)).any():
        raise RequestError("in", "a code lies outside the codebook")
    return codes


def read_latents(frames: Array) -> np.ndarray:
    latents = np.frombuffer(frames.data, np.float32)
    if not np.isfinite(latents).all():
        raise RequestError("in", "a latent is not a finite number")
    return latents
