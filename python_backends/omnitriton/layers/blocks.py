"""Plain layers with their weights read, as functions."""

from collections.abc import Callable, Iterable
from functools import partial, reduce

import torch.nn.functional as F
from torch import Tensor

from omnitriton.layers.weights import Weights

Block = Callable[[Tensor], Tensor]

GROUPS = 32


def chain(blocks: Iterable[Block]) -> Block:
    steps = list(blocks)
    return lambda x: reduce(lambda y, step: step(y), steps, x)


def linear(weights: Weights, inputs: int, outputs: int) -> Block:
    return partial(F.linear, weight=weights.take("weight", outputs, inputs), bias=weights.take("bias", outputs))


def conv(weights: Weights, inputs: int, outputs: int, kernel: tuple[int, ...]) -> Block:
    """It keeps the size."""
    weight = weights.take("weight", outputs, inputs, *kernel)
    bias = weights.take("bias", outputs)
    return partial(F.conv2d if len(kernel) == 2 else F.conv3d, weight=weight, bias=bias, padding=kernel[0] // 2)


def group_norm(weights: Weights, channels: int, eps: float) -> Block:
    weight = weights.take("weight", channels)
    bias = weights.take("bias", channels)
    return partial(F.group_norm, num_groups=GROUPS, weight=weight, bias=bias, eps=eps)
