"""The video VAE that is stored with the model. To it a picture is a few equal frames."""

from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from omnitriton.families.hunyuan_image.config import VaeConfig
from omnitriton.layers.blocks import Block, chain, conv
from omnitriton.layers.vae import middle, normed_conv, residual
from omnitriton.layers.weights import Weights
from omnitriton.stages.diffusion.output import to_pixels
from omnitriton.stages.diffusion.posterior import from_picture, sample_posterior

CUBE = (3, 3, 3)


class VaeEncoder:
    def __init__(self, weights: Weights, config: VaeConfig) -> None:
        weights = _precise(weights) / "vae.encoder"
        widths = config.block_out_channels
        blocks = [conv(weights / "conv_in", 3, widths[0], CUBE)]
        for level, width in enumerate(widths):
            own = weights / "down" / level
            blocks += [residual(own / "block" / at, width, width, CUBE) for at in range(config.layers_per_block)]
            if (left := config.ffactor_spatial >> level) > 1:
                frames = 2 if left <= config.ffactor_temporal else 1
                blocks.append(_halving(own / "downsample.conv", width, widths[level + 1], frames))
        self._body = chain([*blocks, middle(weights / "mid", widths[-1], CUBE)])
        self._end = normed_conv(weights, "_out", widths[-1], 2 * config.latent_channels, CUBE)
        self._config = config
        self._device = weights.device

    def __call__(self, picture: Image.Image, generator: torch.Generator) -> Tensor:
        """A sample of the latents, [channels, rows, columns]."""
        config = self._config
        x = self._body(
            from_picture(picture, self._device)[None, :, None].expand(-1, -1, config.ffactor_temporal, -1, -1)
        )
        latents = sample_posterior((self._end(x) + _narrowed(x, 2 * config.latent_channels))[0, :, 0], generator)
        return (latents - (config.shift_factor or 0)) * config.scaling_factor


class VaeDecoder:
    def __init__(self, weights: Weights, config: VaeConfig) -> None:
        weights = _precise(weights) / "vae.decoder"
        widths = config.block_out_channels[::-1]
        first = conv(weights / "conv_in", config.latent_channels, widths[0], CUBE)
        blocks = [lambda x: first(x) + _widened(x, widths[0]), middle(weights / "mid", widths[0], CUBE)]
        for level, width in enumerate(widths):
            own = weights / "up" / level
            blocks += [residual(own / "block" / at, width, width, CUBE) for at in range(config.layers_per_block + 1)]
            if config.ffactor_spatial >> level > 1:
                frames = 2 if config.ffactor_temporal >> level > 1 else 1
                blocks.append(_doubling(own / "upsample.conv", width, widths[level + 1], frames))
        self._body = chain([*blocks, normed_conv(weights, "_out", widths[-1], 3, CUBE)])
        self._config = config
        self._device = weights.device

    def __call__(self, latents: Tensor) -> np.ndarray:
        """[height, width, 3] bytes: the last frame."""
        latents = latents.to(self._device.place) / self._config.scaling_factor + (self._config.shift_factor or 0)
        return to_pixels(self._body(latents[None, :, None].to(self._device.dtype))[0, :, -1])


def _precise(weights: Weights) -> Weights:
    """The makers run it in float16 beside a bfloat16 backbone."""
    return weights.on(replace(weights.device, dtype=torch.float16)) if weights.device.dtype.itemsize == 2 else weights


def _halving(weights: Weights, inputs: int, outputs: int, frames: int) -> Block:
    """Each cell of `frames` by 2 by 2 goes into the channels."""
    mix = conv(weights, inputs, outputs // (4 * frames), CUBE)

    def folded(x: Tensor) -> Tensor:
        cells = x.unflatten(4, (-1, 2)).unflatten(3, (-1, 2)).unflatten(2, (-1, frames))
        return cells.permute(0, 3, 5, 7, 1, 2, 4, 6).flatten(1, 4)

    return lambda x: folded(mix(x)) + _narrowed(folded(x), outputs)


def _doubling(weights: Weights, inputs: int, outputs: int, frames: int) -> Block:
    mix = conv(weights, inputs, 4 * frames * outputs, CUBE)

    def double(x: Tensor) -> Tensor:
        cells = (mix(x) + _widened(x, 4 * frames * outputs)).unflatten(1, (frames, 2, 2, outputs))
        return cells.permute(0, 4, 5, 1, 6, 2, 7, 3).flatten(6).flatten(4, 5).flatten(2, 3)

    return double


def _narrowed(x: Tensor, channels: int) -> Tensor:
    return x.unflatten(1, (channels, -1)).mean(2)


def _widened(x: Tensor, channels: int) -> Tensor:
    return x.repeat_interleave(channels // x.shape[1], 1)
