"""The convolutional half of a speech codec, streamed exactly: latent frames to samples."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.kernels.operands import Conv
from omnitriton.layers.weights import Weights

DILATIONS = (1, 3, 9)


class _Upsampler(NamedTuple):
    """A transposed convolution, then a ConvNeXt block."""

    stretch: Conv
    depthwise: Conv
    norm: tuple[Tensor, Tensor]
    widen: Conv
    narrow: Conv


class _Block(NamedTuple):
    stretch: Conv
    units: list[tuple[Conv, Conv]]


class Vocoder:
    """Owns the weights, and each slot's convolution state. The code2wav stage's engine thread runs it.

    Each snake activation is attached to the convolution before it.

    With `trimmed`, every block's first `stride` outputs are cut off, as Qwen3-Omni does. We compute them all the same,
    let later layers take them as zeros, and leave the caller to drop the first `skip` samples.
    """

    def __init__(self, weights: Weights, config: Any, width: int, slots: int, trimmed: bool) -> None:
        self._device = weights.device
        self._slots = slots
        self.skip = 0
        self._upsamplers = [
            self._upsampler(weights / "upsample" / at, width, stride)
            for at, stride in enumerate(config.upsampling_ratios)
        ]
        decoder = weights / "decoder"
        channels = config.decoder_dim
        count = len(config.upsample_rates)
        after = [decoder / at / "block.0" for at in range(1, count + 1)] + [decoder / (count + 1)]
        self._first = _then(self.causal(decoder / 0, width, channels, 7), after[0], channels)
        self._blocks = []
        for at, stride in enumerate(config.upsample_rates, 1):
            self._blocks.append(self._block(decoder / at / "block", channels, stride, trimmed, after[at]))
            channels //= 2
        self._last = self.causal(decoder / (count + 2), channels, 1, 7)

    def __call__(self, x: Tensor, frames: Tensor) -> Tensor:
        """Latents [frames, width] to float32 samples [frames, samples a frame]."""
        conv = self._device.ops.conv
        width = x.shape[1]
        for up in self._upsamplers:
            x = conv(x, up.stretch, frames).view(-1, width)
            normed = F.layer_norm(conv(x, up.depthwise, frames), (width,), *up.norm, eps=1e-6)
            x = conv(F.gelu(conv(normed, up.widen, frames)), up.narrow, frames, x)
        x = conv(x, self._first, frames)
        for stretch, units in self._blocks:
            residual = x.new_empty(len(x), len(stretch.weight))
            channels = x.shape[1] // 2
            x = conv(x, stretch, frames, None, residual).view(-1, channels)
            residual = residual.view(-1, channels)
            for wide, mix in units:
                x = self._device.ops.residual_unit(x, wide, mix, frames, residual)
        return conv(x, self._last, frames).view(len(frames), -1)

    def _conv(self, weight: Tensor, bias: Tensor, dilation: int = 1) -> Conv:
        _, taps, inputs = weight.shape
        state = self._device.zeros(self._slots, (taps - 1) * dilation, inputs)
        return Conv(weight.contiguous(), bias.float(), state, dilation, self.skip)

    def causal(self, weights: Weights, inputs: int, outputs: int, taps: int, dilation: int = 1) -> Conv:
        """A layer with state for the same streams. Trimming applies to it as to the last block made."""
        weight = weights.take("conv.weight", outputs, inputs, taps)
        return self._conv(weight.mT, weights.take("conv.bias", outputs), dilation)

    def _transposed(self, weights: Weights, inputs: int, outputs: int, stride: int, taps: int) -> Conv:
        """One input row gives `stride` output rows, side by side."""
        weight = weights.take("conv.weight", inputs, outputs, taps * stride).unflatten(2, (taps, stride))
        return self._conv(
            weight.flip(2).permute(3, 1, 2, 0).flatten(0, 1), weights.take("conv.bias", outputs).repeat(stride)
        )

    def _upsampler(self, weights: Weights, width: int, stride: int) -> _Upsampler:
        block = weights / 1
        taps = block.take("dwconv.conv.weight", width, 1, 7)
        gamma = block.take("gamma", width)
        narrow = block.take("pwconv2.weight", width, 4 * width) * gamma[:, None]
        return _Upsampler(
            self._transposed(weights / 0, width, width, stride, 1),
            # As diagonal matrices: 2% more arithmetic in all, and no second kind of convolution.
            self._conv(taps[:, 0].T.diag_embed().transpose(0, 1), block.take("dwconv.conv.bias", width)),
            (block.take("norm.weight", width), block.take("norm.bias", width)),
            self._conv(block.take("pwconv1.weight", 4 * width, width)[:, None], block.take("pwconv1.bias", 4 * width)),
            self._conv(narrow[:, None], block.take("pwconv2.bias", width) * gamma),
        )

    def _block(self, weights: Weights, inputs: int, stride: int, trimmed: bool, following: Weights) -> _Block:
        channels = inputs // 2
        units = [weights / at for at in range(2, 2 + len(DILATIONS))]
        stretch = _then(self._transposed(weights / 1, inputs, channels, stride, 2), units[0] / "act1", channels)
        self.skip = (self.skip + trimmed) * stride
        after = [unit / "act1" for unit in units[1:]] + [following]
        return _Block(
            stretch,
            [
                (
                    _then(self.causal(unit / "conv1", channels, channels, 7, dilation), unit / "act2", channels),
                    _then(self.causal(unit / "conv2", channels, channels, 1), snake, channels),
                )
                for unit, dilation, snake in zip(units, DILATIONS, after, strict=True)
            ],
        )


def _then(conv: Conv, snake: Weights, channels: int) -> Conv:
    alpha, beta = (snake.take(name, channels).float().exp() for name in ("alpha", "beta"))
    return replace(conv, snake=torch.stack([alpha, 1 / (beta + 1e-9)]).repeat(1, len(conv.weight) // channels))
