"""Qwen2.5-Omni's encoder stage. Text to speak passes through it, on its way to the thinker."""

from itertools import pairwise, zip_longest
from typing import Any

import torch
from torch import Tensor

from omnitriton.layers.encoder import (
    AudioStem,
    audio_layers,
    dense,
    layer_norm,
    sinusoids,
)
from omnitriton.layers.spectrogram import FFT, HOP
from omnitriton.layers.weights import Weights
from omnitriton.protocol.messages import Body, Close, Open, Speech, Text
from omnitriton.stages.encoder.multimodal import MultimodalEncoder
from omnitriton.stages.encoder.qwen_vision import WindowedVision
from omnitriton.stages.encoder.towers import Towers
from omnitriton.stages.worker import Job, Port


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


class ChunkedTowers(Towers):
    pairs_markers = True

    def __init__(self, weights: Weights, config: Any) -> None:
        self.config = config
        self.audio = AudioEncoder(weights / "thinker.audio_tower", config.audio_config)
        self.vision = WindowedVision(weights / "thinker.visual", config.vision_config, joined_qkv=False)

    def times(self, seconds: Tensor) -> Tensor:
        return super().times(seconds).floor()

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
