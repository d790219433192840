"""Qwen2.5-Omni's encoder stage. Text to speak passes through it, on its way to the thinker."""

from collections.abc import Callable
from itertools import pairwise, zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.layers.encoder import (
    AudioStem,
    EncoderLayer,
    Merger,
    Norm,
    audio_layers,
    dense,
    joined,
    layer_norm,
    sinusoids,
)
from omnitriton.layers.spectrogram import FFT, HOP
from omnitriton.layers.weights import Weights
from omnitriton.protocol.messages import Body, Close, Open, Speech, Text
from omnitriton.stages.encoder.multimodal import MultimodalEncoder
from omnitriton.stages.encoder.towers import Towers
from omnitriton.stages.worker import Job, Port

ALIGNMENT = 16  # a matrix whose sides are not multiples of this misses the GPU's fast kernels


class AudioEncoder:
    window_chunks = 1
    trailing_zeros = FFT  # the processor would pad a sound to five minutes, or cut it there

    def __init__(self, weights: Weights, config: Any) -> None:
        width = config.d_model
        self.device = weights.device
        self.mels: int = config.num_mel_bins
        self.output_width: int = config.output_dim
        self.chunk_frames: int = 2 * config.n_window
        self.layers = audio_layers(weights, config, key_bias=False)
        self._stem = AudioStem(weights, self.mels, width)
        self._positions = sinusoids(config.n_window, width).to(self.device.place, self.device.dtype)
        self._norm = layer_norm(weights / "ln_post", width)
        self._projection = dense(weights / "proj", self.output_width, width)

    def frames(self, samples: int) -> int:
        return -(-samples // HOP)

    def rows(self, frames: int) -> int:
        return -(-frames // 2)

    def positions(self, frames: int) -> int:
        return self.rows(frames) // 2

    def embed(self, features: Tensor, frames: Tensor, extents: Tensor) -> Tensor:
        return self._stem(features, frames) + self._positions

    def project(self, x: Tensor) -> Tensor:
        return self.device.ops.product(self._norm((x[0::2] + x[1::2]) / 2), self._projection)


class VisionEncoder:
    def __init__(self, weights: Weights, config: Any) -> None:
        width = config.hidden_size
        self.device = weights.device
        self.patch: int = config.patch_size
        self.merge: int = config.spatial_merge_size
        self.frames: int = config.temporal_patch_size
        self.output_width: int = config.out_hidden_size
        self.window: int | None = config.window_size // self.merge // self.patch
        self.full_layers = list(config.fullatt_block_indexes)
        self.layers = [_block(weights / "blocks" / at, config) for at in range(config.depth)]
        norm = _rms_norm(weights / "merger.ln_q", width)
        merger = Merger(weights / "merger", norm, width * self.merge**2, self.output_width)
        self.outputs: list[tuple[int, Callable[[Tensor], Tensor]]] = [(config.depth - 1, merger)]
        kernel = weights.take("patch_embed.proj.weight", width, 3, self.frames, self.patch, self.patch)
        self._patch_embedding = weights.linear(kernel.flatten(1))

    def embed(self, pixels: Tensor, places: Tensor) -> Tensor:
        return self.device.ops.product(pixels, self._patch_embedding)


def _rms_norm(weights: Weights, width: int) -> Norm:
    return Norm(weights.device.ops, weights.take("weight", width), None, 1e-6)


def _block(weights: Weights, config: Any) -> EncoderLayer:
    width = config.hidden_size
    inner = config.intermediate_size
    mlp = weights / "mlp"
    extra = -inner % ALIGNMENT
    halves = [mlp / "gate_proj", mlp / "up_proj"]
    up = torch.cat([F.pad(half.take("weight", inner, width), (0, 0, 0, extra)) for half in halves])
    up_bias = torch.cat([F.pad(half.take("bias", inner), (0, extra)) for half in halves])
    down = F.pad(mlp.take("down_proj.weight", width, inner), (0, extra))
    return EncoderLayer(
        weights.device.ops,
        config.num_heads,
        _rms_norm(weights / "norm1", width),
        joined(weights / "attn", "qkv", width),
        dense(weights / "attn.proj", width, width),
        _rms_norm(weights / "norm2", width),
        weights.linear(up, up_bias),
        weights.linear(down, mlp.take("down_proj.bias", width)),
        "swiglu" if config.hidden_act == "silu" else f"gated {config.hidden_act}",
    )


class ChunkedTowers(Towers):
    pairs_markers = True

    def __init__(self, weights: Weights, config: Any) -> None:
        self.config = config
        self.audio = AudioEncoder(weights / "thinker.audio_tower", config.audio_config)
        self.vision = VisionEncoder(weights / "thinker.visual", config.vision_config)

    def times(self, exact: Tensor) -> Tensor:
        return exact.floor()

    def order(self, video_times: Tensor, audio_times: Tensor) -> Tensor:
        """Two seconds of patches, then those two seconds of sound."""
        size = int(self.config.position_id_per_seconds * self.config.seconds_per_chunk)
        order: list[int] = []
        chunks = zip_longest(_chunks(video_times, size), _chunks(audio_times, size), fillvalue=(0, 0))
        for video_span, (start, end) in chunks:
            order += [*range(*video_span), *range(len(video_times) + start, len(video_times) + end)]
        return torch.tensor(order)


def _chunks(times: Tensor, size: int) -> list[tuple[int, int]]:
    """As in transformers, a position starts one chunk at most, however many the times have skipped."""
    starts = [0]
    for at, time in enumerate(times.tolist()):
        if time >= len(starts) * size:
            starts.append(at)
    return list(pairwise([*starts, len(times)]))


class RelayingEncoder(MultimodalEncoder):
    def open(self, port: Port, opening: Open) -> Job:
        if not isinstance(opening, Speech):
            return super().open(port, opening)
        port.forward(opening)
        if not opening.live:
            port.finish()
        return _Relay(port)


class _Relay(Job):
    def __init__(self, port: Port) -> None:
        self._port = port

    def feed(self, body: Body) -> None:
        if isinstance(body, Text):
            self._port.forward(body)
        elif isinstance(body, Close):
            self._port.finish()
