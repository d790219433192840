"""What HiFi-GAN's descendants share: snakes, and residual blocks of several reaches."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.kernels.operands import WindowConv
from omnitriton.layers.weights import Weights
from omnitriton.ops.device import Device


class Convolution(NamedTuple):
    """Over [batch, channels, time]."""

    weight: Tensor
    bias: Tensor
    before: int  # zeros on each side
    after: int
    dilation: int = 1
    stride: int = 1

    def __call__(self, x: Tensor) -> Tensor:
        groups = x.shape[1] // self.weight.shape[1]
        if self.before == self.after:
            return F.conv1d(x, self.weight, self.bias, self.stride, self.before, self.dilation, groups)
        return F.conv1d(
            F.pad(x, (self.before, self.after)), self.weight, self.bias, self.stride, 0, self.dilation, groups
        )


def convolution(weights: Weights, outputs: int, inputs: int, taps: int, causal: bool, dilation: int = 1) -> Convolution:
    """Its output is as long as its input."""
    reach = (taps - 1) * dilation
    weight = weights.take("weight", outputs, inputs, taps)
    after = 0 if causal else reach // 2
    return Convolution(weight, weights.take("bias", outputs), reach - after, after, dilation)


def product_dtype(device: Device) -> torch.dtype:
    """Of the residual blocks' convolutions. float16 is as precise as TF32, and all else stays in float32."""
    return torch.float16 if device.is_cuda and device.dtype != torch.float32 else torch.float32


class Snake:
    """Over float32 [batch, time, channels]."""

    def __init__(self, device: Device, frequency: Tensor, damping: Tensor) -> None:
        self.ops = device.ops
        self.factors = torch.stack([frequency, 1 / (damping + 1e-9)])

    def __call__(self, x: Tensor, lengths: Tensor, dtype: torch.dtype) -> Tensor:
        return self.ops.snake(x, self.factors, dtype)


class BlockKind(NamedTuple):
    """What all of a vocoder's residual blocks share."""

    causal: bool
    snake: Callable[[Weights, int, int, int], Snake]  # loads, for some channels, a unit's first or second (0 or 1)
    dtype: torch.dtype


class ResidualBlock:
    """Over float32 [batch, time, channels]."""

    def __init__(self, weights: Weights, channels: int, taps: int, dilations: Sequence[int], kind: BlockKind) -> None:
        def layer(own: Weights, dilation: int) -> WindowConv:
            saved = convolution(own, channels, channels, taps, kind.causal, dilation)
            return WindowConv(saved.weight.mT.contiguous().to(kind.dtype), saved.bias, saved.before, dilation)

        self._ops = weights.device.ops
        self._dtype = kind.dtype
        self._units = [
            (
                kind.snake(weights, channels, at, 0),
                layer(weights / "convs1" / at, dilation),
                kind.snake(weights, channels, at, 1),
                layer(weights / "convs2" / at, 1),
            )
            for at, dilation in enumerate(dilations)
        ]

    def __call__(self, x: Tensor, lengths: Tensor) -> Tensor:
        for first, wide, second, narrow in self._units:
            inner = self._ops.window_conv(first(x, lengths, self._dtype), wide)
            x = self._ops.window_conv(second(inner, lengths, self._dtype), narrow, x)
        return x


def blend(blocks: list[ResidualBlock], x: Tensor, lengths: Tensor) -> Tensor:
    """The mean of their outputs, for [batch, channels, time]."""
    x = x.mT.contiguous()
    return reduce(Tensor.add_, [block(x, lengths) for block in blocks]).div_(len(blocks)).mT
