"""The causal convolutions that streaming vocoders are made of. Each snake is attached to the convolution before it."""

from dataclasses import replace
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from omnitriton.kernels.operands import Conv
from omnitriton.layers.weights import Weights
from omnitriton.ops.device import Device
from omnitriton.ops.plain import PlainOps

DILATIONS = (1, 3, 9)  # of a block's residual units


class StreamingConvs:
    """Makes layers with state for the same streams, from weights as torch saves them."""

    def __init__(self, device: Device, slots: int) -> None:
        self._device = device
        self._slots = slots
        self.skip = 0  # see `Conv.skip`, for the layers that are made from now on

    def causal(self, weight: Tensor, bias: Tensor, dilation: int = 1) -> Conv:
        return self._conv(weight.mT, bias, dilation)

    def depthwise(self, weight: Tensor, bias: Tensor, dilation: int = 1) -> Conv:
        """As diagonal matrices: more arithmetic, which a GPU has to spare, and no second kind of convolution."""
        return self._conv(weight[:, 0].T.diag_embed().transpose(0, 1), bias, dilation)

    def transposed(self, weight: Tensor, bias: Tensor, stride: int) -> Conv:
        """One input row gives `stride` output rows, side by side."""
        taps = weight.unflatten(2, (-1, stride)).flip(2)
        return self._conv(taps.permute(3, 1, 2, 0).flatten(0, 1), bias.repeat(stride), 1)

    def _conv(self, weight: Tensor, bias: Tensor, dilation: int) -> Conv:
        _, taps, inputs = weight.shape
        state = self._device.zeros(self._slots, (taps - 1) * dilation, inputs)
        return Conv(weight.contiguous(), bias.float(), state, dilation, self.skip)


def then_snake(conv: Conv, factors: Tensor | None) -> Conv:
    """`factors` is [2, channels]: each one's frequency, and its amplitude."""
    return conv if factors is None else replace(conv, snake=factors.repeat(1, len(conv.weight) // factors.shape[1]))


class ConvNextUpsampler:
    """A transposed convolution, then a ConvNeXt block."""

    def __init__(self, convs: StreamingConvs, weights: Weights, width: int, stride: int) -> None:
        self._ops = weights.device.ops
        own = weights / "0.conv"
        self.stretch = convs.transposed(own.take("weight", width, width, stride), own.take("bias", width), stride)
        block = weights / 1
        self.depthwise = convs.depthwise(
            block.take("dwconv.conv.weight", width, 1, 7), block.take("dwconv.conv.bias", width)
        )
        self._norm = block.take("norm.weight", width), block.take("norm.bias", width)
        widen = block.take("pwconv1.weight", 4 * width, width)
        self._widen = convs.causal(widen[..., None], block.take("pwconv1.bias", 4 * width))
        gamma = block.take("gamma", width)
        narrow = block.take("pwconv2.weight", width, 4 * width) * gamma[:, None]
        self._narrow = convs.causal(narrow[..., None], block.take("pwconv2.bias", width) * gamma)

    def __call__(self, x: Tensor, frames: Tensor) -> Tensor:
        conv = self._ops.conv
        width = x.shape[1]
        x = conv(x, self.stretch, frames).view(-1, width)
        normed = F.layer_norm(conv(x, self.depthwise, frames), (width,), *self._norm, eps=1e-6)
        return conv(F.gelu(conv(normed, self._widen, frames)), self._narrow, frames, x)


class UpsamplingBlock(NamedTuple):
    """A transposed convolution that halves the channels, then residual units."""

    stretch: Conv
    units: list[tuple[Conv, Conv]]

    def __call__(self, ops: PlainOps, x: Tensor, frames: Tensor) -> Tensor:
        residual = x.new_empty(len(x), len(self.stretch.weight))
        channels = x.shape[1] // 2
        x = ops.conv(x, self.stretch, frames, None, residual).view(-1, channels)
        residual = residual.view(-1, channels)
        for wide, mix in self.units:
            x = ops.residual_unit(x, wide, mix, frames, residual)
        return x
