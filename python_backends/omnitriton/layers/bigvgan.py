"""BigVGAN, a vocoder whose snakes work at twice the rate so that they do not alias."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import kaiser_sinc_filter1d

from omnitriton.layers.hifigan import BlockKind, ResidualBlock, Snake, blend, convolution
from omnitriton.layers.weights import Weights
from omnitriton.ops.flow import within

TAPS = 12


class _SmoothSnake(Snake):
    def __init__(self, weights: Weights, channels: int) -> None:
        super().__init__(weights.device, *(weights.take(f"act.{name}", channels).exp() for name in ("alpha", "beta")))
        self._taps = kaiser_sinc_filter1d(0.25, 0.3, TAPS).flatten().to(weights.device.place)

    def __call__(self, x: Tensor, lengths: Tensor, dtype: torch.dtype) -> Tensor:
        return self.ops.smooth_snake(x, lengths, self.factors, self._taps, dtype)


def _activation(weights: Weights, channels: int, unit: int, which: int) -> _SmoothSnake:
    return _SmoothSnake(weights / "activations" / (2 * unit + which), channels)


class BigVGAN:
    def __init__(self, weights: Weights, config: Any, dtype: torch.dtype) -> None:
        block_kind = BlockKind(False, _activation, dtype)
        channels = config.upsample_initial_channel
        kinds = len(config.resblock_kernel_sizes)
        self._first = convolution(weights / "conv_pre", channels, config.mel_dim, 7, causal=False)
        self._stages = []
        for at, (stride, taps) in enumerate(zip(config.upsample_rates, config.upsample_kernel_sizes, strict=True)):
            up = weights / "ups" / at / 0
            channels = channels // 2
            upsample = up.take("weight", 2 * channels, channels, taps), up.take("bias", channels)
            blocks = [
                ResidualBlock(weights / "resblocks" / (at * kinds + kind), channels, *sizes, block_kind)
                for kind, sizes in enumerate(
                    zip(config.resblock_kernel_sizes, config.resblock_dilation_sizes, strict=True)
                )
            ]
            self._stages.append((upsample, stride, (taps - stride) // 2, blocks))
        self._last_snake = _SmoothSnake(weights / "activation_post", channels)
        self._last = weights.take("conv_post.weight", 1, channels, 7)

    def __call__(self, mel: Tensor, lengths: Tensor) -> Tensor:
        """From [batch, mels, frames] to [batch, 1, samples], before any last bias and whatever bounds them."""
        x = self._first(within(mel, lengths))
        for upsample, stride, padding, blocks in self._stages:
            x = F.conv_transpose1d(within(x, lengths), *upsample, stride, padding)
            lengths = lengths * stride
            x = blend(blocks, x, lengths)
        x = self._last_snake(x.mT, lengths, x.dtype).mT
        return F.conv1d(x, self._last, padding=3)
