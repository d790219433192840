"""Qwen3-Omni's towers, from the tensor names of the published checkpoint."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.layers.encoder import audio_layers, dense, layer_norm, sinusoids
from omnitriton.layers.spectrogram import HOP
from omnitriton.layers.weights import Weights
from omnitriton.stages.encoder.qwen_vision import DeepstackVision
from omnitriton.stages.encoder.towers import Towers

STRIDE = 8  # frames for each row, after three convolutions


class AudioEncoder:
    """Owns the audio tower's weights, and no request's state. The encoder stage's engine thread runs it."""

    trailing_zeros = 0

    def __init__(self, weights: Weights, config: Any) -> None:
        width = config.d_model
        channels = config.downsample_hidden_size
        self.device = weights.device
        self.mels: int = config.num_mel_bins
        self.output_width: int = config.output_dim
        self.chunk_frames: int = 2 * config.n_window
        self.window_chunks: int = config.n_window_infer // self.chunk_frames
        self.layers = audio_layers(weights, config, key_bias=True)
        self._convolutions = [
            (
                weights.take(f"conv2d{at}.weight", channels, inputs, 3, 3).to(memory_format=torch.channels_last),
                weights.take(f"conv2d{at}.bias", channels),
            )
            for at, inputs in enumerate((1, channels, channels), 1)
        ]
        bands = -(-self.mels // STRIDE)
        by_channel = weights.take("conv_out.weight", width, channels * bands).view(width, channels, bands)
        self._conv_out = weights.linear(by_channel.mT.flatten(1))
        self._positions = sinusoids(self.rows(self.chunk_frames), width).to(self.device.place, self.device.dtype)
        self._norm = layer_norm(weights / "ln_post", width)
        self._inner = dense(weights / "proj1", width, width)
        self._outer = dense(weights / "proj2", self.output_width, width)

    def frames(self, samples: int) -> int:
        return samples // HOP

    def rows(self, frames: int) -> int:
        whole, rest = divmod(frames, self.chunk_frames)
        return whole * -(-self.chunk_frames // STRIDE) + -(-rest // STRIDE)

    positions = rows

    def embed(self, features: Tensor, frames: Tensor, extents: Tensor) -> Tensor:
        """The reference pads a chunk only to its recording's longest, so past that the convolutions must see zeros."""
        x = features.mT[:, None].contiguous(memory_format=torch.channels_last)
        for weight, bias in self._convolutions:
            x = F.gelu(F.conv2d(x, weight, bias, stride=2, padding=1))
            extents = (extents / 2).ceil()
            x.masked_fill_(torch.arange(x.shape[3], device=x.device) >= extents[:, None, None, None], 0)
        return self.device.ops.product(x.permute(0, 3, 2, 1).flatten(2), self._conv_out) + self._positions

    def project(self, x: Tensor) -> Tensor:
        product = self.device.ops.product
        return product(F.gelu(product(self._norm(x), self._inner)), self._outer)


class OmniTowers(Towers):
    def __init__(self, weights: Weights, config: Any) -> None:
        self.config = config
        self.audio = AudioEncoder(weights / "thinker.audio_tower", config.audio_config)
        self.vision = DeepstackVision(weights / "thinker.visual", config.vision_config)

    def order(self, video_times: Tensor, audio_times: Tensor) -> Tensor:
        """In order of time, patches first on a tie."""
        return torch.cat([video_times, audio_times]).argsort(stable=True)
