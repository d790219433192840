"""The video VAE that is stored with the model, and the vae stage. To it a picture is a few equal frames."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from omnitriton.families.hunyuan_image import HunyuanImage
from omnitriton.families.hunyuan_image.blocks import Block, chain, conv, group_norm
from omnitriton.families.hunyuan_image.config import VaeConfig
from omnitriton.layers.weights import Weights
from omnitriton.protocol.messages import VaeRequest
from omnitriton.stages.arrays import to_tensor
from omnitriton.stages.context import StageContext
from omnitriton.stages.diffusion.output import send_images, to_pixels
from omnitriton.stages.diffusion.serial_worker import SerialWorker
from omnitriton.stages.worker import Port

CUBE = (3, 3, 3)
POINT = (1, 1, 1)
EPS = 1e-6


class VaeEncoder:
    def __init__(self, weights: Weights, config: VaeConfig) -> None:
        weights = _precise(weights) / "vae.encoder"
        widths = config.block_out_channels
        blocks = [conv(weights / "conv_in", 3, widths[0], CUBE)]
        for level, width in enumerate(widths):
            own = weights / "down" / level
            blocks += [_residual(own / "block" / at, width) for at in range(config.layers_per_block)]
            if (left := config.ffactor_spatial >> level) > 1:
                frames = 2 if left <= config.ffactor_temporal else 1
                blocks.append(_halving(own / "downsample.conv", width, widths[level + 1], frames))
        self._body = chain([*blocks, _middle(weights / "mid", widths[-1])])
        self._end = _step(weights, "_out", widths[-1], 2 * config.latent_channels)
        self._config = config
        self._device = weights.device

    def __call__(self, picture: Image.Image, generator: torch.Generator) -> Tensor:
        """A sample of the latents, [channels, rows, columns]."""
        config = self._config
        device = self._device
        pixels = torch.from_numpy(np.array(picture)).to(device.place).permute(2, 0, 1) / 127.5 - 1
        x = self._body(pixels[None, :, None].to(device.dtype).expand(-1, -1, config.ffactor_temporal, -1, -1))
        mean, log_variance = (self._end(x) + _narrowed(x, 2 * config.latent_channels))[0, :, 0].float().chunk(2)
        noise = torch.randn(mean.shape, generator=generator).to(device.place)
        latents = mean + (log_variance.clamp(-30, 20) / 2).exp() * noise
        return (latents - (config.shift_factor or 0)) * config.scaling_factor


class VaeDecoder:
    def __init__(self, weights: Weights, config: VaeConfig) -> None:
        weights = _precise(weights) / "vae.decoder"
        widths = config.block_out_channels[::-1]
        first = conv(weights / "conv_in", config.latent_channels, widths[0], CUBE)
        blocks = [lambda x: first(x) + _widened(x, widths[0]), _middle(weights / "mid", widths[0])]
        for level, width in enumerate(widths):
            own = weights / "up" / level
            blocks += [_residual(own / "block" / at, width) for at in range(config.layers_per_block + 1)]
            if config.ffactor_spatial >> level > 1:
                frames = 2 if config.ffactor_temporal >> level > 1 else 1
                blocks.append(_doubling(own / "upsample.conv", width, widths[level + 1], frames))
        self._body = chain([*blocks, _step(weights, "_out", widths[-1], 3)])
        self._config = config
        self._device = weights.device

    def __call__(self, latents: Tensor) -> np.ndarray:
        """[height, width, 3] bytes: the last frame."""
        latents = latents.to(self._device.place) / self._config.scaling_factor + (self._config.shift_factor or 0)
        return to_pixels(self._body(latents[None, :, None].to(self._device.dtype))[0, :, -1])


class HunyuanVae(SerialWorker):
    takes = VaeRequest

    def __init__(self, context: StageContext[HunyuanImage]) -> None:
        config = context.family.config.vae
        super().__init__(context)
        self._decode = VaeDecoder(context.open_weights(), config)
        self.warm_up(lambda: self._decode(torch.zeros(config.latent_channels, 16, 16)))

    def work(self, port: Port, opening: VaeRequest) -> None:
        send_images(port, (self._decode(latents) for latents in to_tensor(opening.samples) if not port.closed))


def _precise(weights: Weights) -> Weights:
    """The makers run it in float16 beside a bfloat16 backbone."""
    return weights.on(replace(weights.device, dtype=torch.float16)) if weights.device.dtype.itemsize == 2 else weights


def _step(weights: Weights, suffix: str, inputs: int, outputs: int) -> Block:
    norm = group_norm(weights / f"norm{suffix}", inputs, EPS)
    return chain([norm, F.silu, conv(weights / f"conv{suffix}", inputs, outputs, CUBE)])


def _residual(weights: Weights, width: int) -> Block:
    branch = chain(_step(weights, suffix, width, width) for suffix in "12")
    return lambda x: x + branch(x)


def _middle(weights: Weights, width: int) -> Block:
    norm = group_norm(weights / "attn_1.norm", width, EPS)
    *projections, out = (conv(weights / "attn_1" / name, width, width, POINT) for name in ("q", "k", "v", "proj_out"))

    def attend(x: Tensor) -> Tensor:
        normed = norm(x)
        q, k, v = (project(normed).flatten(2).mT[:, None].contiguous() for project in projections)
        return x + out(F.scaled_dot_product_attention(q, k, v)[:, 0].mT.reshape(x.shape))

    return chain([_residual(weights / "block_1", width), attend, _residual(weights / "block_2", width)])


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
