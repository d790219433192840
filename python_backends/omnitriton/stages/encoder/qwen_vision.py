"""Qwen's two vision encoders, which other models borrow. Each owns its weights, and no request's state."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.layers.encoder import EncoderLayer, Merger, Norm, dense, joined, layer_norm
from omnitriton.layers.weights import Weights

ALIGNMENT = 16  # a matrix whose sides are not multiples of this misses the GPU's fast kernels
# For `Weights.spelt`, where a checkpoint has Qwen3-VL's own names.
QWEN3_VL_SPELLINGS = {
    "merger_list": "deepstack_merger_list",
    ".ln_q.": ".norm.",
    ".mlp.0.": ".linear_fc1.",
    ".mlp.2.": ".linear_fc2.",
}


class WindowedVision:
    """Qwen2.5-VL's."""

    def __init__(self, weights: Weights, config: Any, joined_qkv: bool = True) -> None:
        width = config.hidden_size
        self.device = weights.device
        self.patch: int = config.patch_size
        self.merge: int = config.spatial_merge_size
        self.frames: int = config.temporal_patch_size
        self.output_width: int = config.out_hidden_size
        self.window: int | None = config.window_size // self.merge // self.patch
        self.full_layers = list(config.fullatt_block_indexes)
        self.layers = [_gated_block(weights / "blocks" / at, config, joined_qkv) for at in range(config.depth)]
        norm = _rms_norm(weights / "merger.ln_q", width)
        merger = Merger(weights / "merger", norm, width * self.merge**2, self.output_width)
        self.outputs: list[tuple[int, Callable[[Tensor], Tensor]]] = [(config.depth - 1, merger)]
        kernel = weights.take("patch_embed.proj.weight", width, 3, self.frames, self.patch, self.patch)
        self._patch_embedding = weights.linear(kernel.flatten(1))

    def embed(self, pixels: Tensor, places: Tensor) -> Tensor:
        return self.device.ops.product(pixels, self._patch_embedding)


def _rms_norm(weights: Weights, width: int) -> Norm:
    return Norm(weights.device.ops, weights.take("weight", width), None, 1e-6)


def _gated_block(weights: Weights, config: Any, joined_qkv: bool) -> EncoderLayer:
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
        dense(weights / "attn.qkv", 3 * width, width) if joined_qkv else joined(weights / "attn", "qkv", width),
        dense(weights / "attn.proj", width, width),
        _rms_norm(weights / "norm2", width),
        weights.linear(up, up_bias),
        weights.linear(down, mlp.take("down_proj.bias", width)),
        "swiglu" if config.hidden_act == "silu" else f"gated {config.hidden_act}",
    )


class DeepstackVision:
    """Qwen3-VL's, under Qwen3-Omni's names."""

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
