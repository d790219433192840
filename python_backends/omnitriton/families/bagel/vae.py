"""FLUX's VAE, under its makers' tensor names."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from omnitriton.families.bagel.config import Vae
from omnitriton.layers.blocks import Block, chain, conv
from omnitriton.layers.vae import middle, normed_conv, residual
from omnitriton.layers.weights import Weights
from omnitriton.stages.diffusion.output import to_pixels
from omnitriton.stages.diffusion.posterior import from_picture, sample_posterior

SQUARE = (3, 3)


class VaeEncoder:
    def __init__(self, weights: Weights, config: Vae) -> None:
        weights = weights / "encoder"
        width = config.ch
        blocks = [conv(weights / "conv_in", 3, width, SQUARE)]
        for level, factor in enumerate(config.ch_mult):
            own = weights / "down" / level
            blocks.append(_level(own, width, config.ch * factor, config.num_res_blocks))
            width = config.ch * factor
            if level < len(config.ch_mult) - 1:
                blocks.append(_halving(own / "downsample.conv", width))
        blocks.append(middle(weights / "mid", width, SQUARE))
        self._body = chain([*blocks, normed_conv(weights, "_out", width, 2 * config.z_channels, SQUARE)])
        self._config = config
        self._device = weights.device

    def __call__(self, picture: Image.Image, generator: torch.Generator) -> Tensor:
        """A sample of the latents, [channels, rows, columns]."""
        moments = self._body(from_picture(picture, self._device)[None])[0]
        return (sample_posterior(moments, generator) - self._config.shift_factor) * self._config.scale_factor


class VaeDecoder:
    def __init__(self, weights: Weights, config: Vae) -> None:
        weights = weights / "decoder"
        width = config.ch * config.ch_mult[-1]
        blocks = [conv(weights / "conv_in", config.z_channels, width, SQUARE), middle(weights / "mid", width, SQUARE)]
        for level, factor in reversed(list(enumerate(config.ch_mult))):
            own = weights / "up" / level
            blocks.append(_level(own, width, config.ch * factor, config.num_res_blocks + 1))
            width = config.ch * factor
            if level:
                blocks += [partial(F.interpolate, scale_factor=2), conv(own / "upsample.conv", width, width, SQUARE)]
        self._body = chain([*blocks, normed_conv(weights, "_out", width, 3, SQUARE)])
        self._config = config
        self._device = weights.device

    def __call__(self, latents: Tensor) -> np.ndarray:
        """[height, width, 3] bytes."""
        latents = latents.to(self._device.place) / self._config.scale_factor + self._config.shift_factor
        return to_pixels(self._body(latents[None].to(self._device.dtype))[0])


def _level(weights: Weights, inputs: int, outputs: int, count: int) -> Block:
    return chain(residual(weights / "block" / at, outputs if at else inputs, outputs, SQUARE) for at in range(count))


def _halving(weights: Weights, width: int) -> Block:
    """It pads only below and on the right."""
    weight = weights.take("weight", width, width, *SQUARE)
    bias = weights.take("bias", width)
    return lambda x: F.conv2d(F.pad(x, (0, 1, 0, 1)), weight, bias, stride=2)
