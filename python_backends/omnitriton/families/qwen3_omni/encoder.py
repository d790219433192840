"""Qwen3-Omni's audio and vision encoders, from the tensor names of the published checkpoint."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.layers.encoder import EncoderLayer, Merger, audio_layers, dense, layer_norm, sinusoids
from omnitriton.layers.spectrogram import HOP
from omnitriton.layers.weights import Weights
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


class VisionEncoder:
    """Owns the vision tower's weights, and no request's state. The encoder stage's engine thread runs it."""

    window: int | None = None

    def __init__(self, weights: Weights, config: Any) -> None:
        width = config.hidden_size
        self.device = weights.device
        self.patch: int = config.patch_size
        self.merge: int = config.spatial_merge_size
        self.frames: int = config.temporal_patch_size
        self.output_width: int = config.out_hidden_size
        self.layers = [_block(weights / "blocks" / at, config) for at in range(config.depth)]
        self.full_layers: list[int] = []
        cell = width * self.merge**2
        mergers = [(config.depth - 1, weights / "merger", width)]
        mergers += [
            (layer, weights / "merger_list" / at, cell) for at, layer in enumerate(config.deepstack_visual_indexes)
        ]
        self.outputs: list[tuple[int, Callable[[Tensor], Tensor]]] = [
            (layer, Merger(own, layer_norm(own / "ln_q", normed, 1e-6), cell, self.output_width))
            for layer, own, normed in mergers
        ]
        kernel = weights.take("patch_embed.proj.weight", width, 3, self.frames, self.patch, self.patch)
        self._patch_embedding = weights.linear(kernel.flatten(1), weights.take("patch_embed.proj.bias", width))
        self._table = weights.take("pos_embed.weight", config.num_position_embeddings, width)
        self._side = int(config.num_position_embeddings**0.5)

    def embed(self, pixels: Tensor, places: Tensor) -> Tensor:
        """The table of positions is a square that is stretched over the frame."""
        exact = places[:, :2].float() * (self._side - 1) / (places[:, 2:] - 1).clamp(min=1)
        below = exact.floor()
        taps = torch.stack([below, (below + 1).clamp(max=self._side - 1)], 2).long()
        shares = torch.stack([1 - (exact - below), exact - below], 2)
        corners = (taps[:, 0, :, None] * self._side + taps[:, 1, None]).flatten(1)
        weights = (shares[:, 0, :, None] * shares[:, 1, None]).flatten(1)
        positions = self._table[corners[:, 0]] * weights[:, :1]
        for corner in range(1, 4):
            positions.addcmul_(self._table[corners[:, corner]], weights[:, corner, None])
        return self.device.ops.product(pixels, self._patch_embedding).add_(positions)


def _block(weights: Weights, config: Any) -> EncoderLayer:
    width = config.hidden_size
    inner = config.intermediate_size
    return EncoderLayer(
        weights.device.ops,
        config.num_heads,
        layer_norm(weights / "norm1", width, 1e-6),
        dense(weights / "attn.qkv", 3 * width, width),
        dense(weights / "attn.proj", width, width),
        layer_norm(weights / "norm2", width, 1e-6),
        dense(weights / "mlp.linear_fc1", inner, width),
        dense(weights / "mlp.linear_fc2", width, inner),
        config.hidden_act,
    )


class OmniTowers(Towers):
    def __init__(self, weights: Weights, config: Any) -> None:
        self.config = config
        self.audio = AudioEncoder(weights / "thinker.audio_tower", config.audio_config)
        self.vision = VisionEncoder(weights / "thinker.visual", config.vision_config)

    def order(self, video_times: Tensor, audio_times: Tensor) -> Tensor:
        """In order of time, patches first on a tie."""
        return torch.cat([video_times, audio_times]).argsort(stable=True)
