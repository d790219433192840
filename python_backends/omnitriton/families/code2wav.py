"""The code2wav stage of families whose talker makes codes."""

import numpy as np

from omnitriton.engine.codec import LONGEST_CHUNK, Chunk, CodecRunner
from omnitriton.errors import RequestError
from omnitriton.families.playback import SILENCE, Playback
from omnitriton.messages import Audio, Body, Close, Decoding, Frames, Open
from omnitriton.topology import FRAME_SECONDS
from omnitriton.worker import Job, Port, Worker


class CodecWorker(Worker):
    """Each step is one codec call, filled with the chunks whose listeners will run dry soonest."""

    def __init__(self, runner: CodecRunner, slots: int) -> None:
        self.runner, self.free_slots = runner, list(range(slots))
        self.jobs: list[_Decoding] = []
        self._slots, self._steps = slots, 0

    def open(self, port: Port, opening: Open) -> Job:
        if not isinstance(opening, Decoding):
            raise self.refusal()
        self.jobs.append(_Decoding(self, port))
        return self.jobs[-1]

    def step(self) -> bool:
        batch, room = {}, self.runner.most_frames
        for job in sorted((job for job in self.jobs if len(job.codes)), key=lambda job: job.playback.lead):
            if room and (chunk := job.next_chunk(room)):
                batch[job], room = chunk, room - len(chunk.codes)
        if batch:
            self._steps += 1
            for job, pcm in zip(batch, self.runner.run(list(batch.values())), strict=True):
                job.send(pcm)
        return bool(batch)

    def counters(self) -> dict[str, int]:
        return {"running": self._slots - len(self.free_slots), "steps": self._steps}


class _Decoding(Job):
    def __init__(self, worker: CodecWorker, port: Port) -> None:
        self.codes = np.empty((0, worker.runner.codec.groups), np.int16)
        self.playback = Playback()
        self._worker, self._port = worker, port
        self._slot: int | None = None
        self._position, self._closed = 0, False

    def feed(self, body: Body) -> None:
        if isinstance(body, Frames):
            codes = np.frombuffer(body.frames.data, np.int16).reshape(-1, self.codes.shape[1])
            if codes.min() < 0 or codes.max() >= self._worker.runner.codec.codebook:
                raise RequestError("in", "a code lies outside the codebook")
            self.codes = np.concatenate([self.codes, codes])
        elif isinstance(body, Close):
            self._closed = True
            self._finish_if_done()

    def next_chunk(self, room: int) -> Chunk | None:
        if self._slot is None:
            if not self._worker.free_slots:
                return None
            self._slot = self._worker.free_slots.pop()
        codes, self.codes = np.split(self.codes, [min(room, LONGEST_CHUNK)])
        self._position += len(codes)
        self.playback.add(len(codes) * FRAME_SECONDS)
        return Chunk(self._slot, self._position - len(codes), codes)

    def send(self, pcm: bytes) -> None:
        if pcm:
            self._port.reply(Audio(pcm))
        self._finish_if_done()

    def release(self) -> None:
        self._worker.jobs.remove(self)
        if self._slot is not None:
            self._worker.free_slots.append(self._slot)

    def _finish_if_done(self) -> None:
        if self._closed and not len(self.codes):
            if not self._position:
                self._port.reply(SILENCE)
            self._port.finish()
