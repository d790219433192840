"""The code2wav stage of families that solve a flow from codes to a spectrogram, and give that to a vocoder.

Both work on windows: a chunk, with a bounded context around it. Where a stream is cut depends on its length alone,
never on when its codes come, so a seed gives the same audio under any load.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.engine import memory
from omnitriton.engine.windows import Window, WindowRunner, lengths_up_to
from omnitriton.errors import RequestError
from omnitriton.families.output import Output
from omnitriton.layers.device import Device
from omnitriton.layers.mel_dit import MelDiT
from omnitriton.messages import Body, Close, Decoding, Frames, Open
from omnitriton.worker import Job, Port, Worker

NEED = memory.Need(5 * memory.GIB)  # the published weights, the graphs, and the largest call's activations
CALL = 40_000  # frames times evaluations in one call on a GPU: enough to fill it, and soon over
VOCODER_CALL = 600  # frames
GRACE = 0.25  # seconds: a first chunk comes after those of listeners who have less than this in hand


class Chunking(NamedTuple):
    """The flow's sizes are in codes. All but the first two are whole blocks of its attention."""

    first: int  # the fewest in the first chunk, which ends with a block
    peek: int  # that the last code's condition reads
    smallest: int  # a later chunk is half of what came before it, within these two
    largest: int
    history: int  # before a chunk, besides all of the prompt
    ahead: int  # solved after a chunk as its context, and then again with the next
    longest_prompt: int
    vocoder_history: int  # in frames of the spectrogram, like the next
    vocoder_delay: int  # held back until what follows them is final


class Voice:
    """What a family knows of one stream. `start` and `end` count frames of the spectrogram, from the prompt's first."""

    def spoken(self, codes: list[int]) -> list[int]:
        """Those of the talker's latest codes that are to be decoded."""
        return codes

    def conditions(self, codes: list[int], start: int, end: int) -> Tensor:
        """From all the codes so far, their part of the DiT's input [frames, 2, width]: guided, and free."""
        raise NotImplementedError

    def noise(self, start: int, end: int) -> Tensor:
        raise NotImplementedError

    def features(self, mel: Tensor, position: int, played: slice) -> Tensor:
        """The vocoder's input for a window that starts `position` frames after the prompt."""
        return mel


class FlowCodec:
    device: Device
    dit: MelDiT
    chunking: Chunking
    codebook: int
    frames_per_code: int
    of_point: Tensor  # [width, mels]: the part of the DiT's input layer that takes the solver's point
    features: int  # in a frame of the vocoder's input

    def voice(self, opening: Decoding) -> Voice:
        raise NotImplementedError

    def embed(self, point: Tensor, conditions: Tensor) -> Tensor:
        """The DiT's input [2 * batch, frames, width]: the guided batch, and then the free one."""
        return (conditions.movedim(2, 0) + F.linear(point, self.of_point)).flatten(0, 1).contiguous()

    def vocode(self, features: Tensor, lengths: Tensor) -> Tensor:
        """[batch, frames, samples in a frame], from -1 to 1."""
        raise NotImplementedError


class FlowWorker(Worker):
    """Each step solves the chunk whose listener will run dry soonest, with any others that fit the same call."""

    def __init__(self, codec: FlowCodec) -> None:
        self.codec, self.jobs, self._steps, self._frames = codec, list[_Flowing](), 0, 0
        device, shape, sizes, rate = codec.device, codec.dit.shape, codec.chunking, codec.frames_per_code
        evaluations, call = len(codec.dit.solver.times), CALL if device.is_cuda else CALL // 8
        self.blank = (
            device.zeros(1, evaluations + 1, shape.mels),
            device.zeros(1, 2, shape.width),
            device.zeros(1, dtype=torch.bool),
        )
        chunk = (sizes.largest + sizes.ahead) * rate
        window = (sizes.longest_prompt + sizes.history) * rate + chunk
        self._flow = WindowRunner(
            device, self._solve, self.blank, lengths_up_to(window, shape.block), call // evaluations
        )
        lengths = lengths_up_to(sizes.vocoder_history + sizes.vocoder_delay + chunk, shape.block)
        self._vocoder = WindowRunner(device, self._pcm, (device.zeros(1, codec.features),), lengths, VOCODER_CALL)
        self._warm_up()

    def open(self, port: Port, opening: Open) -> Job:
        if not isinstance(opening, Decoding):
            raise self.refusal()
        if not 0 <= opening.unplayed <= self.codec.chunking.longest_prompt:
            raise RequestError("in", "the prompt is too long for the decoder")
        self.codec.device.activate()
        self.jobs.append(_Flowing(self, port, opening))
        return self.jobs[-1]

    def step(self) -> bool:
        due = sorted((job for job in self.jobs if job.due), key=lambda job: job.lead)
        if due:
            self._decode([due[at] for at in self._flow.choose([job.window_length for job in due])])
        return bool(due)

    def counters(self) -> dict[str, int]:
        return {"running": len(self.jobs), "steps": self._steps, "solved_frames": self._frames}

    def _decode(self, batch: list["_Flowing"]) -> None:
        windows = [job.window() for job in batch]
        self._steps, self._frames = self._steps + 1, self._frames + sum(len(window[0]) for window in windows)
        solved = zip(batch, windows, self._flow(windows), strict=True)
        pcm = self._vocoder([job.take(path, window[1]) for job, window, path in solved])
        for job, samples in zip(batch, pcm, strict=True):
            job.send(samples)

    def _solve(self, path: Tensor, conditions: Tensor, known: Tensor, lengths: Tensor) -> Tensor:
        return self.codec.dit.solve(lambda point: self.codec.embed(point, conditions), path, known, lengths)

    def _pcm(self, features: Tensor, lengths: Tensor) -> Tensor:
        return (self.codec.vocode(features, lengths) * 32767).round_().to(torch.int16)

    def _warm_up(self) -> None:
        """The work on a stream outside the graphs loads its kernels at their first use."""
        job = _Flowing(self, Port("code2wav", lambda *_: None, lambda _: None, lambda: None), Decoding())
        job.codes, job.closed = [0] * self.codec.chunking.first, True
        self._decode([job])
        self._steps = self._frames = 0
        self.codec.device.release_unused()


class _Flowing(Job):
    def __init__(self, worker: FlowWorker, port: Port, opening: Decoding) -> None:
        self.output, self.codes, self.closed = Output(port, opening.speed), list[int](), False
        self._worker, self._port, self.voice = worker, port, worker.codec.voice(opening)
        self._sizes, self._rate, self._prompt = worker.codec.chunking, worker.codec.frames_per_code, opening.unplayed
        self._block = worker.codec.dit.shape.block // self._rate
        self._start, self._end = 0, self._whole_blocks(self._prompt + self._sizes.first)  # of the next chunk, in codes
        self._context = tuple(part[:0] for part in worker.blank[:2])  # the paths and conditions of solved frames
        self._mel, self._played = self._context[0][:, -1], 0  # the latest final frames; frames sent since the prompt
        self._playing = slice(0)  # of the vocoder's window

    def feed(self, body: Body) -> None:
        if isinstance(body, Frames):
            codes = np.frombuffer(body.frames.data, np.int16).tolist()
            if not all(0 <= code < self._worker.codec.codebook for code in codes):
                raise RequestError("in", "a code lies outside the codebook")
            self.codes += codes if len(self.codes) < self._prompt else self.voice.spoken(codes)
        elif isinstance(body, Close):
            self.closed = True
            if len(self.codes) <= self._prompt:
                self.output.finish()

    def release(self) -> None:
        self._worker.jobs.remove(self)

    @property
    def lead(self) -> float:
        return self.output.playback.lead if self.output.playback.started else GRACE

    @property
    def due(self) -> bool:
        return self.closed or len(self.codes) >= self._end + self._sizes.ahead + self._sizes.peek

    @property
    def window_length(self) -> int:
        return len(self._context[0]) + (self._reach - self._start) * self._rate

    def window(self) -> Window:
        start, end, (path, conditions) = self._start * self._rate, self._reach * self._rate, self._context
        fresh = self.voice.noise(start, end).to(path.device, non_blocking=True)[:, None].expand(-1, *path.shape[1:])
        return (
            torch.cat([path, fresh]),
            torch.cat([conditions, self.voice.conditions(self.codes, start, end)]),
            torch.arange(self.window_length, device=path.device) < len(path),
        )

    def take(self, path: Tensor, conditions: Tensor) -> Window:
        """From the solved window, the vocoder's."""
        sizes, rate, last = self._sizes, self._rate, self._is_last
        first = max(len(self._context[0]), self._prompt * rate)
        final = len(path) - (0 if last else self._reach - self._end) * rate
        mel, position = torch.cat([self._mel, path[first:, -1]]), max(0, self._played - sizes.vocoder_history)
        settled = len(self._mel) + final - first
        self._playing = slice(self._played - position, settled - (0 if last else sizes.vocoder_delay))
        self._played = position + self._playing.stop
        self._mel = mel[max(0, self._playing.stop - sizes.vocoder_history) : settled]

        anchor = self._whole_blocks(self._prompt) * rate
        recent = slice(max(anchor, final - sizes.history * rate), final)
        self._context = tuple(torch.cat([part[:anchor], part[recent]]) for part in (path, conditions))
        size = (self._end - self._prompt) // 2 // self._block * self._block
        self._start = len(self.codes) if last else self._end
        self._end += min(max(size, sizes.smallest), sizes.largest)
        return (self.voice.features(mel, position, self._playing),)

    def send(self, pcm: Tensor) -> None:
        samples = pcm[self._playing].cpu().numpy().tobytes()
        with self._port.guard():
            self.output.send(samples)
            if self._start == len(self.codes):
                self.output.finish()

    @property
    def _reach(self) -> int:
        return min(len(self.codes), self._end + self._sizes.ahead)

    @property
    def _is_last(self) -> bool:
        """Never for a chunk that could have been solved before its stream's end was known."""
        return len(self.codes) < self._end + max(self._sizes.ahead, 1)

    def _whole_blocks(self, codes: int) -> int:
        return -(-codes // self._block) * self._block
