"""Qwen2.5-Omni's vocoder."""

import math

from torch import Tensor

from omnitriton.layers.bigvgan import BigVGAN

FLOOR = 115  # decibels


class Vocoder(BigVGAN):
    def __call__(self, mel: Tensor, lengths: Tensor) -> Tensor:
        """Natural logarithms [batch, frames, mels] to samples [batch, frames, samples in a frame]."""
        decibels = mel.mT * (20 / math.log(10)) - 20
        samples = super().__call__((2 * decibels / FLOOR + 1).clamp(-1, 1), lengths)
        return samples.clamp(-1, 1).view(*mel.shape[:2], -1)
