"""The code2wav stage of families whose talker makes codes or latents for a codec that streams exactly."""

import time
from collections import deque
from collections.abc import Callable

import numpy as np

from omnitriton.engine.codec_runner import Chunk, Codec, CodecRunner, ring_pages
from omnitriton.engine.scheduler import IDLE_AFTER
from omnitriton.kernels.operands import PAGE
from omnitriton.layers.weights import Weights
from omnitriton.loading import memory
from omnitriton.loading.weights import MetaWeights
from omnitriton.ops.device import Device
from omnitriton.protocol.messages import Array, Code2WavRequest
from omnitriton.protocol.settings import Settings
from omnitriton.stages.code2wav.worker import Code2WavJob, Code2WavWorker, read_codes, read_latents
from omnitriton.stages.worker import Port

SOON = 0.3  # seconds of lead, below which a chunk is decoded at once
NOW = 0.1  # seconds of lead, below which a chunk shares a call with first chunks
REPLAYED = 72  # frames from which a stream that gave up its slot gets its state back: the attention's window
ACTIVATIONS = memory.GIB // 2  # of the largest call, in 16 bits


def codec_slots(settings: Settings) -> int:
    """More than the talker's, since a stream that it has finished may still have frames to decode."""
    return settings.sequences * 5 // 4 + 4


def codec_need(build: Callable[[Weights], Codec], settings: Settings, device: Device) -> memory.MemoryNeed:
    meta_weights = MetaWeights(device.dtype)
    codec = build(meta_weights)
    per_slot = codec.slot_bytes
    if transformer := codec.transformer:
        per_slot += ring_pages(transformer.heads.window or 0) * PAGE * transformer.bytes_per_position
    return memory.MemoryNeed(
        meta_weights.size + codec_slots(settings) * per_slot, working=ACTIVATIONS * device.dtype.itemsize // 2
    )


class CodecWorker(Code2WavWorker["CodecJob"]):
    """Owns the codec's runner and its slots. The stage's engine thread runs it.

    Each step is one codec call, filled with the chunks whose listeners will run dry soonest.

    A large call costs half as much a frame as a small one. So on a GPU, chunks that are not needed soon wait for
    company, and stay out of the calls that a listener is waiting for.

    Given the vocoder's `receptive_field` in frames, unplayed frames that lie beyond it go through the transformer only.
    """

    def __init__(self, codec: Codec, slots: int, sample_rate: int, receptive_field: int | None = None) -> None:
        super().__init__()
        self.sample_rate = sample_rate
        self.runner = CodecRunner(codec, slots, primes=receptive_field is not None)
        self.receptive_field = receptive_field
        self.free_slots = list(range(slots))
        self._slots = slots
        self._steps = 0
        self._coalesces = codec.device.is_cuda

    def new_job(self, port: Port, opening: Code2WavRequest) -> "CodecJob":
        return CodecJob(self, port, opening)

    def step(self) -> bool:
        priming = self._fill([job for job in self.jobs if len(job.codes) and job.frames_to_prime])
        if priming:
            self.runner.prime(list(priming.values()))
            for job in priming:
                job.send(priming[job], b"")
        batch = self._fill([job for job in self._due() if not job.frames_to_prime])
        if batch:
            self._steps += 1
            for job, pcm in zip(batch, self.runner.run(list(batch.values())), strict=True):
                job.send(batch[job], pcm)
        return bool(priming or batch)

    def _fill(self, jobs: list["CodecJob"]) -> dict["CodecJob", Chunk]:
        batch = {}
        room = self.runner.most_frames
        for job in jobs:
            if room and (chunk := job.next_chunk(room)):
                batch[job] = chunk
                room -= len(chunk.codes)
        return batch

    def take_slot(self) -> int | None:
        """A free one, or else that of a stream which has had nothing to decode for a while."""
        if not self.free_slots and (idle := next((job for job in self.jobs if job.is_idle), None)):
            idle.vacate()
        return self.free_slots.pop() if self.free_slots else None

    def patience(self) -> float | None:
        return SOON / 4 if any(len(job.codes) for job in self.jobs) else None

    def _due(self) -> list["CodecJob"]:
        jobs = sorted((job for job in self.jobs if len(job.codes)), key=lambda job: job.output.playback.rank)
        if self._coalesces and self.free_slots and not all(job.output.playback.started for job in jobs):
            return [job for job in jobs if job.output.playback.lead < NOW]
        if not self._coalesces or sum(len(job.codes) for job in jobs) >= self.runner.most_frames:
            return jobs
        return [job for job in jobs if job.closed or job.output.playback.lead < SOON]

    def counters(self) -> dict[str, int]:
        return {"running": self._slots - len(self.free_slots), "steps": self._steps}


class CodecJob(Code2WavJob):
    """Owns a stream's undecoded codes and its slot, on the engine thread."""

    def __init__(self, worker: CodecWorker, port: Port, opening: Code2WavRequest) -> None:
        super().__init__(worker, port, opening, worker.sample_rate)
        self.codes = np.empty((0, worker.runner.codec.groups), np.int16)
        self._worker = worker
        self._unplayed = opening.unplayed
        self._slot: int | None = None
        self._position = 0  # in frames, since it last took a slot
        self._earlier = 0  # frames that were played before that
        self._latest: deque[np.ndarray] = deque(maxlen=REPLAYED)  # chunks
        self._decoded_at = 0.0

    @property
    def is_idle(self) -> bool:
        return self._slot is not None and not len(self.codes) and time.monotonic() - self._decoded_at > IDLE_AFTER

    @property
    def frames_to_prime(self) -> int:
        """How many of the next frames are too early to reach a played sample through the vocoder."""
        reach = self._worker.receptive_field
        return 0 if reach is None else max(0, self._unplayed - reach - self._position)

    @property
    def length(self) -> int:
        played = self._earlier + self._position + len(self.codes) - self._unplayed
        return played * self._worker.runner.codec.samples_per_frame

    @property
    def drained(self) -> bool:
        return not len(self.codes)

    def add_frames(self, frames: Array) -> None:
        codec = self._worker.runner.codec
        codes = read_codes(frames, codec.codebook) if codec.codebook else read_latents(frames).view(np.int32)
        self.codes = np.concatenate([self.codes, codes.reshape(-1, codec.groups)])

    def next_chunk(self, room: int) -> Chunk | None:
        if self._slot is None and not self._take_slot():
            return None
        assert self._slot is not None
        count = min(room, self._worker.runner.codec.longest_chunk, self.frames_to_prime or room)
        codes, self.codes = np.split(self.codes, [count])
        self._position += len(codes)
        self._latest.append(codes)
        self._decoded_at = time.monotonic()
        return Chunk(self._slot, self._position - len(codes), codes)

    def _take_slot(self) -> bool:
        self._slot = self._worker.take_slot()
        if self._slot is not None and self._position:
            replayed = np.concatenate(self._latest)[-REPLAYED:]
            self.codes = np.concatenate([replayed, self.codes])
            self._latest.clear()
            self._earlier += self._position - self._unplayed
            self._unplayed = len(replayed)
            self._position = 0
        return self._slot is not None

    def vacate(self) -> None:
        if self._slot is not None:
            self._worker.free_slots.append(self._slot)
            self._slot = None

    def send(self, chunk: Chunk, pcm: bytes) -> None:
        codec = self._worker.runner.codec
        first = max(chunk.position * codec.samples_per_frame, codec.skip)  # the sample that `pcm` starts at
        unplayed = max(0, self._unplayed * codec.samples_per_frame - first)
        with self.port.guard():
            self.output.send(pcm[2 * unplayed :])
            self.finish_if_done()

    def release(self) -> None:
        super().release()
        self.vacate()
