"""OmniVoice's code2wav stage. Its codec looks ahead, so it decodes each passage whole."""

from collections import deque

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.families.omnivoice.config import LONGEST_PASSAGE, CodecConfig
from omnitriton.kernels.operands import WindowConv
from omnitriton.layers.dac import snake_factors
from omnitriton.layers.hifigan import product_dtype
from omnitriton.layers.streaming_convs import DILATIONS
from omnitriton.layers.weights import Weights
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Array, Code2WavRequest
from omnitriton.stages.code2wav.worker import Code2WavJob, Code2WavWorker, read_codes
from omnitriton.stages.worker import Port

FADE = 0.1  # seconds at each end of a passage
PEAK = 0.5  # of a first passage in a voice that no clip sets the level of


def code_vectors(weights: Weights, config: CodecConfig, group: int) -> Tensor:
    """Each code's, at the codec's width."""
    own = weights / "quantizer.quantizers" / group
    codebook = own.take("codebook.embed", config.codebook_size, config.codebook_dim)
    return F.linear(
        codebook,
        own.take("project_out.weight", config.width, config.codebook_dim),
        own.take("project_out.bias", config.width),
    )


class DacDecoder:
    """Owns the weights. The stage's engine thread runs it. Its kernels take any length, so it needs no graphs."""

    def __init__(self, weights: Weights, config: CodecConfig, groups: int) -> None:
        self.device = weights.device
        self._dtype = product_dtype(weights.device)
        weights = weights.in_plain_ops(torch.float32)
        dac = config.acoustic_model_config
        self._table = torch.cat([code_vectors(weights, config, group) for group in range(groups)])
        self._table = F.linear(self._table, weights.take("fc2.weight", dac.hidden_size, config.width))
        self._bias = weights.take("fc2.bias", dac.hidden_size)
        self._offsets = torch.arange(groups, dtype=torch.int32, device=weights.device.place) * config.codebook_size
        own = weights / "acoustic_decoder"
        width = dac.decoder_hidden_size
        self._first = self._conv(own / "conv1", width, dac.hidden_size, 7)
        self._blocks = []
        for at, stride in enumerate(dac.upsampling_ratios):
            block = own / "block" / at
            stretch = snake_factors(block / "snake1", width), self._transposed(block / "conv_t1", width, stride)
            width //= 2
            units = [
                self._unit(block / f"res_unit{number}", width, dilation) for number, dilation in enumerate(DILATIONS, 1)
            ]
            self._blocks.append((stretch, units))
        self._last = snake_factors(own / "snake1", width), self._conv(own / "conv2", 1, width, 7)

    def __call__(self, codes: np.ndarray) -> np.ndarray:
        """[frames, groups] to float32 samples."""
        ops = self.device.ops
        ids = self.device.upload(torch.from_numpy(codes.astype(np.int32))) + self._offsets
        x = ops.window_conv((ops.embed(ids, self._table) + self._bias).to(self._dtype)[None], self._first)
        for stretch, units in self._blocks:
            x = self._layer(x, *stretch).view(1, -1, x.shape[2] // 2)
            for wide, mix in units:
                x = self._layer(self._layer(x, *wide), *mix, x)
        return self._layer(x, *self._last).flatten().cpu().numpy()

    def _layer(self, x: Tensor, snake: Tensor, conv: WindowConv, residual: Tensor | None = None) -> Tensor:
        ops = self.device.ops
        return ops.window_conv(ops.snake(x, snake, self._dtype), conv, residual)

    def _conv(self, weights: Weights, outputs: int, inputs: int, taps: int, dilation: int = 1) -> WindowConv:
        weight = weights.take("weight", outputs, inputs, taps).mT.contiguous().to(self._dtype)
        return WindowConv(weight, weights.take("bias", outputs), taps // 2 * dilation, dilation)

    def _transposed(self, weights: Weights, inputs: int, stride: int) -> WindowConv:
        """As three taps that give `stride` output rows side by side."""
        trimmed = -(-stride // 2)
        weight = F.pad(weights.take("weight", inputs, inputs // 2, 2 * stride), (stride - trimmed, trimmed))
        taps = weight.unflatten(2, (3, stride)).flip(2).permute(3, 1, 2, 0).flatten(0, 1)
        return WindowConv(taps.contiguous().to(self._dtype), weights.take("bias", inputs // 2).repeat(stride), 1)

    def _unit(self, weights: Weights, width: int, dilation: int) -> list[tuple[Tensor, WindowConv]]:
        return [
            (snake_factors(weights / "snake1", width), self._conv(weights / "conv1", width, width, 7, dilation)),
            (snake_factors(weights / "snake2", width), self._conv(weights / "conv2", width, width, 1)),
        ]


class PassageDecoder(Code2WavWorker["_PassageJob"]):
    """Each step decodes one passage: that of the listener who will run dry first."""

    def __init__(self, decoder: DacDecoder, config: CodecConfig, groups: int) -> None:
        super().__init__()
        self.config = config
        self.groups = groups
        self._decoder = decoder
        self._steps = 0
        for frames in (1, 16, 256, LONGEST_PASSAGE) if decoder.device.is_cuda else (1,):  # compiles the kernels
            decoder(np.zeros((frames, groups), np.int16))

    def new_job(self, port: Port, opening: Code2WavRequest) -> "_PassageJob":
        return _PassageJob(self, port, opening)

    def step(self) -> bool:
        if not (waiting := [job for job in self.jobs if job.passages]):
            return False
        job = min(waiting, key=lambda job: job.output.playback.rank)
        self._decoder.device.activate()
        self._steps += 1
        with job.port.guard():
            job.play(self._decoder(job.passages.popleft()))
        return True

    def counters(self) -> dict[str, int]:
        return {"running": len(self.jobs), "steps": self._steps}


class _PassageJob(Code2WavJob):
    """Owns a stream's undecoded passages and its level, on the engine thread."""

    def __init__(self, worker: PassageDecoder, port: Port, opening: Code2WavRequest) -> None:
        super().__init__(worker, port, opening, worker.config.sample_rate)
        self.passages: deque[np.ndarray] = deque()
        self._worker = worker
        self._gain = opening.gain
        self._frames = 0

    @property
    def length(self) -> int:
        return self._frames * self._worker.config.hop

    @property
    def drained(self) -> bool:
        return not self.passages

    def add_frames(self, frames: Array) -> None:
        codes = read_codes(frames, self._worker.config.codebook_size).reshape(-1, self._worker.groups)
        if not 0 < len(codes) <= LONGEST_PASSAGE:
            raise RequestError("in", f"a passage has 1 to {LONGEST_PASSAGE} frames")
        self.passages.append(codes)
        self._frames += len(codes)

    def play(self, samples: np.ndarray) -> None:
        if self._gain is None:
            self._gain = PEAK / max(float(np.abs(samples).max()), 1e-3)
        fade = np.linspace(0, 1, min(int(FADE * self._worker.config.sample_rate), len(samples) // 2), dtype=np.float32)
        samples[: len(fade)] *= fade
        samples[-len(fade) :] *= fade[::-1]
        self.output.send_floats(samples * np.float32(self._gain))
        self.finish_if_done()
