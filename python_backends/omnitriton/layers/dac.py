"""The Descript Audio Codec's convolutions in their causal form: a decoder that streams, and an encoder of clips."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from omnitriton.kernels.operands import Conv
from omnitriton.layers.hifigan import Convolution
from omnitriton.layers.streaming_convs import DILATIONS, StreamingConvs, UpsamplingBlock, then_snake
from omnitriton.layers.weights import Weights

Layer = Convolution | Callable[[Tensor], Tensor]


def snake_factors(weights: Weights, channels: int) -> Tensor:
    """float32 [2, channels]: each one's frequency, and its amplitude."""
    alpha = weights.take("alpha", 1, channels, 1).float().flatten()
    return torch.stack([alpha, 1 / (alpha + 1e-9)])


class Modulation(NamedTuple):
    """Of a block's input, before its snake. Both are float32 [channels]."""

    scale: Tensor
    shift: Tensor


class DacDecoder:
    """Owns the weights, and each slot's convolution state. The code2wav stage's engine thread runs it.

    `first` gives its first block's input. `layers` are where its blocks, last snake and last convolution are saved.
    """

    def __init__(
        self,
        convs: StreamingConvs,
        first: Conv,
        layers: Sequence[Weights],
        strides: Sequence[int],
        depthwise: bool = False,
        modulations: Sequence[Modulation] = (),
    ) -> None:
        *blocks, last_snake, last = layers
        self._device = last.device
        self._convs = convs
        self._depthwise = depthwise
        widths = [len(first.weight) >> at for at in range(len(blocks) + 1)]
        saved = [*(block / "block.0" for block in blocks), last_snake]
        snakes = [*map(snake_factors, saved, widths)]
        self._modulated = list(zip(modulations, snakes, strict=False))
        attached = [None if at < len(modulations) else snake for at, snake in enumerate(snakes)]
        self._first = then_snake(first, attached[0])
        self._blocks = [*map(self._block, blocks, widths, strides, attached[1:])]
        self._last = convs.causal(last.weight_normed(1, widths[-1], 7), last.take("bias", 1))

    def __call__(self, x: Tensor, frames: Tensor) -> Tensor:
        """Latents [rows, width] to float32 samples [frames, samples a frame]."""
        ops = self._device.ops
        x = ops.conv(x, self._first, frames)
        for at, block in enumerate(self._blocks):
            if self._modulated:
                (scale, shift), snake = self._modulated[at]
                x = ops.snake(torch.addcmul(shift, x, scale), snake, x.dtype)
            x = block(ops, x, frames)
        return ops.conv(x, self._last, frames).view(len(frames), -1).tanh_()

    def _block(self, weights: Weights, inputs: int, stride: int, following: Tensor | None) -> UpsamplingBlock:
        channels = inputs // 2
        own = weights / "block.1"
        stretch = self._convs.transposed(
            own.weight_normed(inputs, channels, 2 * stride), own.take("bias", channels), stride
        )
        units = [weights / "block" / at / "block" for at in range(2, 2 + len(DILATIONS))]
        opening, *later = (snake_factors(unit / 0, channels) for unit in units)
        built = map(partial(self._unit, channels), units, DILATIONS, [*later, following])
        return UpsamplingBlock(then_snake(stretch, opening), [*built])

    def _unit(self, channels: int, weights: Weights, dilation: int, following: Tensor | None) -> tuple[Conv, Conv]:
        make = self._convs.depthwise if self._depthwise else self._convs.causal
        weight = (weights / 1).weight_normed(channels, 1 if self._depthwise else channels, 7)
        wide = make(weight, weights.take("1.bias", channels), dilation)
        mix = self._convs.causal((weights / 3).weight_normed(channels, channels, 1), weights.take("3.bias", channels))
        return then_snake(wide, snake_factors(weights / 2, channels)), then_snake(mix, following)


class DacEncoder:
    """Samples [clips, 1, time] to [clips, `width`, frames], as far as its last block.

    With `even_padding`, a convolution with an odd stride is padded as if that were one more.
    """

    def __init__(
        self, weights: Weights, width: int, strides: Sequence[int], depthwise: bool = False, even_padding: bool = False
    ) -> None:
        self._layers: list[Layer] = [causal_convolution(weights / 0, width, 1, 7)]
        for at, stride in enumerate(strides, 1):
            block = weights / at / "block"
            for unit, dilation in enumerate(DILATIONS):
                self._layers.append(_residual_unit(block / unit / "block", width, dilation, depthwise))
            narrowing = causal_convolution(block / 4, 2 * width, width, 2 * stride)
            before = stride + stride % 2 * even_padding
            self._layers += [snake_layer(block / 3, width), narrowing._replace(before=before, stride=stride)]
            width *= 2
        self.width = width

    def __call__(self, x: Tensor) -> Tensor:
        for layer in self._layers:
            x = layer(x)
        return x


def causal_convolution(weights: Weights, outputs: int, inputs: int, taps: int, dilation: int = 1) -> Convolution:
    weight = weights.weight_normed(outputs, inputs, taps)
    return Convolution(weight, weights.take("bias", outputs), (taps - 1) * dilation, 0, dilation)


def snake_layer(weights: Weights, channels: int) -> Layer:
    """Over [clips, channels, time]."""
    frequency, amplitude = snake_factors(weights, channels)[..., None].to(weights.device.dtype)
    return lambda x: (x * frequency).sin_().square_().mul_(amplitude).add_(x)


def _residual_unit(weights: Weights, width: int, dilation: int, depthwise: bool) -> Layer:
    first = snake_layer(weights / 0, width)
    wide = causal_convolution(weights / 1, width, 1 if depthwise else width, 7, dilation)
    second = snake_layer(weights / 2, width)
    mix = causal_convolution(weights / 3, width, width, 1)
    return lambda x: mix(second(wide(first(x)))).add_(x)
