"""The diffusion transformer that flow-matching voices share: it attends by blocks, and rotates its first head only."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.layers.ode_solver import Solver
from omnitriton.layers.weights import Weights

TIME_FEATURES = 256
EPS = 1e-6

Affine = tuple[Tensor, Tensor]


class Reach(NamedTuple):
    """The blocks before and after its own that a frame attends to."""

    back: int
    ahead: int


class Shape(NamedTuple):
    mels: int
    width: int
    heads: int
    head: int
    inner: int
    block: int  # frames
    reaches: list[Reach]  # one for each layer
    widen: str  # the names of the feed-forward layers
    narrow: str


class _Layer(NamedTuple):
    qkv: Affine  # outputs are [heads, 3, head]
    out: Affine
    widen: Affine
    narrow: Affine
    modulation: Tensor  # [evaluations, 6, width]: shift, scale and gate, for attention and for the feed-forward


def affine(weights: Weights, outputs: int, inputs: int) -> Affine:
    return weights.take("weight", outputs, inputs), weights.take("bias", outputs)


class MelDiT:
    """Owns the weights, and no stream's state. The code2wav stage's engine thread runs it.

    `weights` are float32, and so is everything but the layers' products, which are in `dtype`.

    The solver's times are fixed, so whatever depends on time alone is worked out here.
    """

    def __init__(self, weights: Weights, shape: Shape, solver: Solver, dtype: torch.dtype) -> None:
        self.shape = shape
        self.solver = solver
        self._dtype = dtype
        self._ops = weights.device.ops
        times = _embed_times(weights / "time_embed.time_mlp", shape.width, solver.times)
        self._layers = [self._layer(weights / "transformer_blocks" / at, times) for at in range(len(shape.reaches))]
        self._last_modulation = self._modulation(weights / "norm_out", times, 2, scales=slice(0, 1))
        self._last = affine(weights / "proj_out", shape.mels, shape.width)
        self._rates = (10_000 ** -(torch.arange(0, shape.head, 2) / shape.head)).to(weights.device.place)

    def solve(self, embed: Callable[[Tensor], Tensor], path: Tensor, known: Tensor, lengths: Tensor) -> Tensor:
        """As `Solver`, for windows that each start a block. `embed` makes the first layer's input from a point."""
        angles = torch.arange(path.shape[1], device=path.device)[:, None] * self._rates
        lengths = lengths.repeat(2)

        def velocity(point: Tensor, at: int) -> Tensor:
            x = embed(point)
            branch = None  # each gated branch joins `x` in the norm that follows it
            gate = None
            for layer, reach in zip(self._layers, self.shape.reaches, strict=True):
                shift, scale, first_gate, second_shift, second_scale, second_gate = layer.modulation[at]
                qkv = F.linear(self._ops.adaptive_norm(x, branch, gate, scale, shift, EPS, self._dtype), *layer.qkv)
                qkv = qkv.unflatten(-1, (self.shape.heads, 3, -1))
                branch = F.linear(self._ops.block_attention(qkv, angles, lengths, self.shape.block, *reach), *layer.out)
                normed = self._ops.adaptive_norm(x, branch, first_gate, second_scale, second_shift, EPS, self._dtype)
                wide = F.gelu(F.linear(normed, *layer.widen), approximate="tanh")
                branch = F.linear(wide, *layer.narrow)
                gate = second_gate
            scale, shift = self._last_modulation[at]
            return F.linear(self._ops.adaptive_norm(x, branch, gate, scale, shift, EPS, x.dtype), *self._last)

        return self.solver(velocity, path, known)

    def _layer(self, weights: Weights, times: Tensor) -> _Layer:
        shape = self.shape
        inner = shape.heads * shape.head
        parts = zip(*(affine(weights / f"attn.to_{name}", inner, shape.width) for name in "qkv"), strict=True)
        products = (
            [torch.stack([each.unflatten(0, (shape.heads, -1)) for each in part], 1).flatten(0, 2) for part in parts],
            affine(weights / "attn.to_out.0", shape.width, inner),
            affine(weights / shape.widen, shape.inner, shape.width),
            affine(weights / shape.narrow, shape.width, shape.inner),
        )
        qkv, out, widen, narrow = ((weight.to(self._dtype), bias.to(self._dtype)) for weight, bias in products)
        return _Layer(qkv, out, widen, narrow, self._modulation(weights / "attn_norm", times, 6, slice(1, 6, 3)))

    def _modulation(self, weights: Weights, times: Tensor, count: int, scales: slice) -> Tensor:
        width = self.shape.width
        modulation = F.linear(times, *affine(weights / "linear", count * width, width)).unflatten(1, (count, width))
        modulation[:, scales] += 1
        return modulation


def _embed_times(weights: Weights, width: int, times: list[float]) -> Tensor:
    half = TIME_FEATURES // 2
    angles = 1000 * torch.tensor(times)[:, None] * 10_000 ** -(torch.arange(half) / (half - 1))
    features = torch.cat([angles.sin(), angles.cos()], 1).to(weights.device.place)
    hidden = F.silu(F.linear(features, *affine(weights / 0, width, TIME_FEATURES)))
    return F.silu(F.linear(hidden, *affine(weights / 2, width, width)))
