"""The code2wav stage of families whose talker makes codes."""

from collections.abc import Callable

import numpy as np

from omnitriton.engine import memory
from omnitriton.engine.codec import LONGEST_CHUNK, Chunk, Codec, CodecRunner, ring_pages
from omnitriton.errors import RequestError
from omnitriton.families.output import Output
from omnitriton.kernels.operands import PAGE
from omnitriton.layers.device import Device
from omnitriton.layers.weights import Inventory, Weights
from omnitriton.messages import Body, Close, Decoding, Frames, Open
from omnitriton.settings import Settings
from omnitriton.worker import Job, Port, Worker

SOON = 0.3  # seconds of lead, below which a chunk is decoded at once
NOW = 0.1  # seconds of lead, below which a chunk shares a call with first chunks
ACTIVATIONS = memory.GIB * 3 // 4  # of the largest call


def codec_slots(settings: Settings) -> int:
    """More than the talker's, since a stream that it has finished may still have frames to decode."""
    return settings.sequences * 5 // 4 + 4


def codec_need(build: Callable[[Weights], Codec], settings: Settings, device: Device) -> memory.Need:
    inventory = Inventory(device.dtype)
    transformer = build(inventory).transformer
    ring = ring_pages(transformer.heads.window or 0) * PAGE * transformer.bytes_per_position
    return memory.Need(inventory.size + codec_slots(settings) * ring + ACTIVATIONS)


class CodecWorker(Worker):
    """Each step is one codec call, filled with the chunks whose listeners will run dry soonest.

    A large call costs half as much a frame as a small one. So on a GPU, chunks that are not needed soon wait for
    company, and stay out of the calls that a listener is waiting for.
    """

    def __init__(self, codec: Codec, slots: int) -> None:
        self.runner, self.free_slots = CodecRunner(codec, slots), list(range(slots))
        self.jobs: list[_Decoding] = []
        self._slots, self._steps, self._gathers = slots, 0, codec.transformer.device.is_cuda

    def open(self, port: Port, opening: Open) -> Job:
        if not isinstance(opening, Decoding):
            raise self.refusal()
        self.jobs.append(_Decoding(self, port, opening))
        return self.jobs[-1]

    def step(self) -> bool:
        batch, room = {}, self.runner.most_frames
        for job in self._due():
            if room and (chunk := job.next_chunk(room)):
                batch[job], room = chunk, room - len(chunk.codes)
        if batch:
            self._steps += 1
            for job, pcm in zip(batch, self.runner.run(list(batch.values())), strict=True):
                job.send(batch[job], pcm)
        return bool(batch)

    def patience(self) -> float | None:
        return SOON / 4 if any(len(job.codes) for job in self.jobs) else None

    def _due(self) -> list["_Decoding"]:
        jobs = sorted((job for job in self.jobs if len(job.codes)), key=lambda job: job.output.playback.lead)
        if self._gathers and self.free_slots and not all(job.output.playback.started for job in jobs):
            return [job for job in jobs if job.output.playback.lead < NOW]
        if not self._gathers or sum(len(job.codes) for job in jobs) >= self.runner.most_frames:
            return jobs
        return [job for job in jobs if job.closed or job.output.playback.lead < SOON]

    def counters(self) -> dict[str, int]:
        return {"running": self._slots - len(self.free_slots), "steps": self._steps}


class _Decoding(Job):
    def __init__(self, worker: CodecWorker, port: Port, opening: Decoding) -> None:
        self.codes = np.empty((0, worker.runner.codec.groups), np.int16)
        self.output = Output(port, opening.speed)
        self._worker, self._port, self._unplayed = worker, port, opening.unplayed
        self._slot: int | None = None
        self._position, self.closed = 0, False

    def feed(self, body: Body) -> None:
        if isinstance(body, Frames):
            codes = np.frombuffer(body.frames.data, np.int16).reshape(-1, self.codes.shape[1])
            if codes.min() < 0 or codes.max() >= self._worker.runner.codec.codebook:
                raise RequestError("in", "a code lies outside the codebook")
            self.codes = np.concatenate([self.codes, codes])
        elif isinstance(body, Close):
            self.closed = True
            self._finish_if_done()

    def next_chunk(self, room: int) -> Chunk | None:
        if self._slot is None:
            if not self._worker.free_slots:
                return None
            self._slot = self._worker.free_slots.pop()
        codes, self.codes = np.split(self.codes, [min(room, LONGEST_CHUNK)])
        self._position += len(codes)
        return Chunk(self._slot, self._position - len(codes), codes)

    def send(self, chunk: Chunk, pcm: bytes) -> None:
        unplayed = max(0, self._unplayed - chunk.position) * self._worker.runner.codec.samples_per_frame
        with self._port.guard():
            self.output.send(pcm[2 * unplayed :])
            self._finish_if_done()

    def release(self) -> None:
        self._worker.jobs.remove(self)
        if self._slot is not None:
            self._worker.free_slots.append(self._slot)

    def _finish_if_done(self) -> None:
        if self.closed and not len(self.codes):
            self.output.finish()
