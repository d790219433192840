"""The convolutional half of Qwen's speech codec, streamed exactly: latent frames to samples."""

from typing import Any

import torch
from torch import Tensor

from omnitriton.kernels.operands import Conv
from omnitriton.layers.streaming_convs import DILATIONS, ConvNextUpsampler, StreamingConvs, UpsamplingBlock, then_snake
from omnitriton.layers.weights import Weights


class Vocoder:
    """Owns the weights, and each slot's convolution state. The code2wav stage's engine thread runs it.

    With `trimmed`, every block's first `stride` outputs are cut off, as Qwen3-Omni does. We compute them all the same,
    let later layers take them as zeros, and leave the caller to drop the first `skip` samples.
    """

    def __init__(self, weights: Weights, config: Any, width: int, slots: int, trimmed: bool) -> None:
        self._ops = weights.device.ops
        self._convs = StreamingConvs(weights.device, slots)
        self._upsamplers = [
            ConvNextUpsampler(self._convs, weights / "upsample" / at, width, stride)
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
        self.skip = self._convs.skip

    def __call__(self, x: Tensor, frames: Tensor) -> Tensor:
        """Latents [frames, width] to float32 samples [frames, samples a frame]."""
        for upsampler in self._upsamplers:
            x = upsampler(x, frames)
        x = self._ops.conv(x, self._first, frames)
        for block in self._blocks:
            x = block(self._ops, x, frames)
        return self._ops.conv(x, self._last, frames).view(len(frames), -1)

    def causal(self, weights: Weights, inputs: int, outputs: int, taps: int, dilation: int = 1) -> Conv:
        """A layer with state for the same streams. Trimming applies to it as to the last block made."""
        weight = weights.take("conv.weight", outputs, inputs, taps)
        return self._convs.causal(weight, weights.take("conv.bias", outputs), dilation)

    def _block(self, weights: Weights, inputs: int, stride: int, trimmed: bool, following: Weights) -> UpsamplingBlock:
        channels = inputs // 2
        units = [weights / at for at in range(2, 2 + len(DILATIONS))]
        saved = weights.take("1.conv.weight", inputs, channels, 2 * stride), weights.take("1.conv.bias", channels)
        stretch = _then(self._convs.transposed(*saved, stride), units[0] / "act1", channels)
        self._convs.skip = (self._convs.skip + trimmed) * stride
        after = [unit / "act1" for unit in units[1:]] + [following]
        return UpsamplingBlock(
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
    return then_snake(conv, torch.stack([alpha, 1 / (beta + 1e-9)]))
