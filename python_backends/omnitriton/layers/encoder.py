"""The bidirectional transformer layer of audio and vision encoders, over inputs of any lengths laid end to end."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.kernels.operands import Linear, Segments
from omnitriton.layers.weights import Weights
from omnitriton.ops.plain import PlainOps
from omnitriton.protocol.errors import SetupError

ACTIVATIONS = ("gelu", "gelu_pytorch_tanh", "swiglu")


class Norm(NamedTuple):
    """A layer norm, or with no bias an RMS norm."""

    ops: PlainOps
    gain: Tensor
    bias: Tensor | None
    eps: float

    def __call__(self, x: Tensor, branch: Tensor | None = None) -> Tensor:
        return self.ops.layer_norm(x, branch, self.gain, self.bias, self.eps)


def layer_norm(weights: Weights, width: int, eps: float = 1e-5) -> Norm:
    return Norm(weights.device.ops, weights.take("weight", width), weights.take("bias", width), eps)


def dense(weights: Weights, outputs: int, inputs: int) -> Linear:
    return weights.linear(weights.take("weight", outputs, inputs), weights.take("bias", outputs))


def joined(weights: Weights, names: Iterable[str], width: int, unbiased: str = "") -> Linear:
    """Square projections of one input, as one product."""
    parts = [(weights / name, name != unbiased) for name in names]
    matrices = [part.take("weight", width, width) for part, _ in parts]
    biases = [part.take("bias", width) if biased else weights.device.zeros(width) for part, biased in parts]
    return weights.linear(torch.cat(matrices), torch.cat(biases))


@dataclass(frozen=True)
class EncoderLayer:
    """Owns one layer's weights and no state. It runs on its encoder's thread."""

    ops: PlainOps
    heads: int
    attention_norm: Norm
    qkv: Linear
    out: Linear
    mlp_norm: Norm
    up: Linear  # for swiglu, the gate's rows and then the others
    down: Linear
    activation: str

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise SetupError(f"the activation {self.activation} is not supported")

    def __call__(self, x: Tensor, segments: Segments, rope: Tensor | None = None) -> None:
        """Updates `x` [rows, width] in place."""
        q, k, v = self.project(x, rope).unbind(1)
        self.finish(x, self.ops.segment_attention(q, k, v, segments))

    def project(self, x: Tensor, rope: Tensor | None) -> Tensor:
        """Queries, keys and values: [rows, 3, heads, head width]."""
        qkv = self.ops.product(self.attention_norm(x), self.qkv).view(len(x), 3, self.heads, -1)
        if rope is not None:
            self.ops.rotate(qkv[:, :2].flatten(1, 2), rope)
        return qkv

    def finish(self, x: Tensor, mixed: Tensor) -> None:
        """All that follows attention, whose output is `mixed`."""
        normed = self.mlp_norm(x, self.ops.product(mixed, self.out))
        x += self.ops.product(self._activated(normed), self.down)

    def flops(self, rows: int, keys: int) -> float:
        matrices = sum(each.weight.numel() for each in (self.qkv, self.out, self.up, self.down))
        return rows * (2.0 * matrices + 4.0 * keys * len(self.attention_norm.gain))

    def _activated(self, x: Tensor) -> Tensor:
        if self.activation != "swiglu":
            return self.ops.gelu_product(x, self.up, tanh=self.activation != "gelu")
        gate, up = self.ops.product(x, self.up).chunk(2, 1)
        return F.silu(gate).mul_(up)


def audio_layers(weights: Weights, config: Any, key_bias: bool) -> list[EncoderLayer]:
    """By Whisper's names, which the Qwen models' audio encoders keep."""
    width = config.d_model
    inner = config.encoder_ffn_dim
    return [
        EncoderLayer(
            weights.device.ops,
            config.encoder_attention_heads,
            layer_norm(own / "self_attn_layer_norm", width),
            joined(own / "self_attn", ("q_proj", "k_proj", "v_proj"), width, "" if key_bias else "k_proj"),
            dense(own / "self_attn.out_proj", width, width),
            layer_norm(own / "final_layer_norm", width),
            dense(own / "fc1", inner, width),
            dense(own / "fc2", width, inner),
            config.activation_function,
        )
        for own in (weights / "layers" / at for at in range(config.encoder_layers))
    ]


def siglip_layer(weights: Weights, config: Any) -> EncoderLayer:
    width = config.hidden_size
    return EncoderLayer(
        weights.device.ops,
        config.num_attention_heads,
        layer_norm(weights / "layer_norm1", width, config.layer_norm_eps),
        joined(weights / "self_attn", ("q_proj", "k_proj", "v_proj"), width),
        dense(weights / "self_attn.out_proj", width, width),
        layer_norm(weights / "layer_norm2", width, config.layer_norm_eps),
        dense(weights / "mlp.fc1", config.intermediate_size, width),
        dense(weights / "mlp.fc2", width, config.intermediate_size),
        config.hidden_act,
    )


class AudioStem:
    """Whisper's two convolutions, which halve the frames. As products, they leave the channels last."""

    def __init__(self, weights: Weights, mels: int, width: int) -> None:
        self._ops = weights.device.ops
        self._first, self._second = (
            weights.linear(own.take("weight", width, inputs, 3).mT.flatten(1), own.take("bias", width))
            for own, inputs in ((weights / "conv1", mels), (weights / "conv2", width))
        )

    def __call__(self, features: Tensor, frames: Tensor | None = None) -> Tensor:
        """From [chunks, frames, mels]. The second sees zeros past each chunk's own `frames`."""
        x = self._convolve(features, self._first, 1)
        if frames is not None:
            x.masked_fill_((torch.arange(x.shape[1], device=x.device) >= frames[:, None])[..., None], 0)
        return self._convolve(x, self._second, 2)

    def _convolve(self, x: Tensor, layer: Linear, stride: int) -> Tensor:
        taps = F.pad(x, (0, 0, 1, 1)).unfold(1, 3, stride).mT.flatten(2).contiguous()
        return F.gelu(self._ops.product(taps, layer))


class Merger:
    """The patches of each cell to one vector. The norm is of a patch or of the cell, as its width says."""

    def __init__(self, weights: Weights, norm: Norm, cell_width: int, output_width: int) -> None:
        self._ops = weights.device.ops
        self._norm = norm
        self._cell_width = cell_width
        self._inner = dense(weights / "mlp.0", cell_width, cell_width)
        self._outer = dense(weights / "mlp.2", output_width, cell_width)

    def __call__(self, x: Tensor) -> Tensor:
        cells = self._norm(x.view(-1, len(self._norm.gain))).view(-1, self._cell_width)
        return self._ops.product(F.gelu(self._ops.product(cells, self._inner)), self._outer)


def sinusoids(length: int, width: int) -> Tensor:
    rates = torch.exp(-math.log(10_000) / (width // 2 - 1) * torch.arange(width // 2))
    angles = torch.outer(torch.arange(length), rates)
    return torch.cat([angles.sin(), angles.cos()], 1)


def run_layers(layers: list[EncoderLayer], x: Tensor, segments: Segments, keys: int) -> Iterator[float]:
    """Yields each layer's arithmetic, for segments of about this many `keys`."""
    for layer in layers:
        layer(x, segments)
        yield layer.flops(len(x), keys)


def segment_tiles(runs: Iterable[tuple[int, int]], tile_rows: int) -> np.ndarray:
    """`Segments.tiles` for runs of rows, given as first and count, that each attend to themselves."""
    tiles = [
        (first + at, min(tile_rows, count - at), first, count)
        for first, count in runs
        for at in range(0, count, tile_rows)
    ]
    return np.array(tiles, np.int32).reshape(-1, 4)
