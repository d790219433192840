"""What HiFi-GAN's descendants share, over [batch, channels, time]: snakes, and residual blocks of several reaches."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.layers.weights import Weights
from omnitriton.ops.flow import apply_snake

Activation = Callable[[Tensor, Tensor], Tensor]  # takes a signal, and each row's length in it


class Convolution(NamedTuple):
    weight: Tensor
    bias: Tensor
    before: int  # zeros on each side
    after: int
    dilation: int = 1
    stride: int = 1

    def __call__(self, x: Tensor) -> Tensor:
        if self.before == self.after:
            return F.conv1d(x, self.weight, self.bias, self.stride, self.before, self.dilation)
        return F.conv1d(F.pad(x, (self.before, self.after)), self.weight, self.bias, self.stride, 0, self.dilation)


def convolution(weights: Weights, outputs: int, inputs: int, taps: int, causal: bool, dilation: int = 1) -> Convolution:
    """Its output is as long as its input."""
    reach = (taps - 1) * dilation
    weight = weights.take("weight", outputs, inputs, taps)
    after = 0 if causal else reach // 2
    return Convolution(weight, weights.take("bias", outputs), reach - after, after, dilation)


class Snake:
    def __init__(self, frequency: Tensor, damping: Tensor) -> None:
        self.factors = torch.stack([frequency, 1 / (damping + 1e-9)])[..., None]

    def __call__(self, x: Tensor, lengths: Tensor) -> Tensor:
        return apply_snake(x, self.factors)


class ResidualBlock:
    """`activation` loads the first or the second (0 or 1) of a unit's two."""

    def __init__(
        self,
        weights: Weights,
        channels: int,
        taps: int,
        dilations: Sequence[int],
        causal: bool,
        activation: Callable[[Weights, int, int, int], Activation],
    ) -> None:
        self._units = [
            (
                activation(weights, channels, at, 0),
                convolution(weights / "convs1" / at, channels, channels, taps, causal, dilation),
                activation(weights, channels, at, 1),
                convolution(weights / "convs2" / at, channels, channels, taps, causal),
            )
            for at, dilation in enumerate(dilations)
        ]

    def __call__(self, x: Tensor, lengths: Tensor) -> Tensor:
        for first, wide, second, narrow in self._units:
            x = narrow(second(wide(first(x, lengths)), lengths)).add_(x)
        return x


def blend(blocks: list[ResidualBlock], x: Tensor, lengths: Tensor) -> Tensor:
    return torch.stack([block(x, lengths) for block in blocks]).mean(0)
