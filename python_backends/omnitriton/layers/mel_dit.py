"""The diffusion transformer that flow-matching voices share: it attends by blocks, and rotates its first head only."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.kernels.operands import Block, Linear
from omnitriton.layers.ode_solver import Solver
from omnitriton.layers.weights import Weights

TIME_FEATURES = 256
EPS = 1e-6
LONGEST_WINDOW = 4096  # frames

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
    """Owns the weights, and any pages of solved blocks. The code2wav stage's engine thread runs it.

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
        self._rotation = _rotation(shape.head).to(weights.device.place)
        self._device = weights.device
        self._cache: Tensor | None = None

    @property
    def page_bytes(self) -> int:
        return math.prod(self._cache_shape(1)) * self._dtype.itemsize

    def allocate(self, pages: int) -> None:
        """A page holds one block's keys and values, at every evaluation."""
        self._cache = self._device.empty(*self._cache_shape(pages), dtype=self._dtype)

    def _cache_shape(self, pages: int) -> tuple[int, ...]:
        shape = self.shape
        return len(self.solver.times), len(self._layers), pages, 2, shape.block, shape.heads, 2, shape.head

    def solve(self, embed: Callable[[Tensor, int], Tensor], path: Tensor, blocks: Tensor) -> Tensor:
        """As `Solver`, with a row of `Block` for each in the batch.

        `embed` makes the first layer's input from a point, and the evaluation's index.
        """
        ops = self._ops

        def velocity(point: Tensor, at: int) -> Tensor:
            x = embed(point, at)
            branch = None  # each gated branch joins `x` in the norm that follows it
            gate = None
            for index, (layer, reach) in enumerate(zip(self._layers, self.shape.reaches, strict=True)):
                shift, scale, first_gate, second_shift, second_scale, second_gate = layer.modulation[at]
                cache = None if self._cache is None else self._cache[at, index]
                qkv = F.linear(ops.adaptive_norm(x, branch, gate, scale, shift, EPS, self._dtype), *layer.qkv)
                qkv = qkv.unflatten(-1, (self.shape.heads, 3, -1))
                branch = F.linear(ops.block_attention(qkv, self._rotation, blocks, cache, *reach), *layer.out)
                normed = ops.adaptive_norm(x, branch, first_gate, second_scale, second_shift, EPS, self._dtype)
                wide = ops.gelu_product(normed.flatten(0, 1), Linear(*layer.widen), tanh=True)
                branch = F.linear(wide, *layer.narrow).view_as(x)
                gate = second_gate
            scale, shift = self._last_modulation[at]
            return F.linear(ops.adaptive_norm(x, branch, gate, scale, shift, EPS, x.dtype), *self._last)

        return self.solver(velocity, path, blocks[:, Block.KNOWN, None] != 0)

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


def _rotation(head: int) -> Tensor:
    """As `block_attention` takes it."""
    angles = torch.arange(LONGEST_WINDOW)[:, None] * 10_000 ** -(torch.arange(0, head, 2) / head)
    return torch.stack([angles.cos(), angles.sin()], 1)
