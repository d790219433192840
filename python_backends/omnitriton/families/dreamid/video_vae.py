"""Wan2.2's VAE through diffusers' class, from the file that its makers saved under their own names."""

from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKLWan
from PIL import Image
from torch import Tensor

from omnitriton.families.dreamid.config import DEVIATIONS, MEANS, VAE_SCALE, VIDEO_CHANNELS, Config
from omnitriton.families.pipelines.wan import use_channels_last
from omnitriton.layers.weights import Weights
from omnitriton.stages.diffusion.output import to_pixels
from omnitriton.stages.diffusion.posterior import from_picture
from omnitriton.stages.diffusion.vae import tiled_if_needed

SPELLINGS = {
    ".norm1.": ".residual.0.",
    ".conv1.": ".residual.2.",
    ".norm2.": ".residual.3.",
    ".conv2.": ".residual.6.",
    "conv_shortcut": "shortcut",
    "conv_in": "conv1",
    "norm_out": "head.0",
    "conv_out": "head.2",
    "post_quant_conv": "conv2",
    "quant_conv": "conv1",
    "mid_block.resnets.0": "middle.0",
    "mid_block.attentions.0": "middle.1",
    "mid_block.resnets.1": "middle.2",
    "downsampler": "downsamples.2",
    "upsampler": "upsamples.3",
    **{f"{way}_blocks.{at}.resnets": f"{way}_blocks.{at}.{way}samples" for way in ("down", "up") for at in range(4)},
    "down_blocks": "downsamples",
    "up_blocks": "upsamples",
}


class _Half:
    unused: tuple[str, ...]

    def __init__(self, weights: Weights, config: Config, allowance: int | None = None) -> None:
        self._device = weights.device
        self._allowance = allowance
        with torch.device("meta"):
            self.vae: Any = AutoencoderKLWan(
                base_dim=config.video_encoder_width,
                decoder_base_dim=config.video_decoder_width,
                z_dim=VIDEO_CHANNELS,
                is_residual=True,
                in_channels=12,
                out_channels=12,
                patch_size=2,
                scale_factor_spatial=VAE_SCALE,
            )
        for name in self.unused:
            setattr(self.vae, name, None)
        weights.spelt(SPELLINGS).assign(self.vae)
        if self._device.is_cuda:
            use_channels_last(self.vae)
        self._means, self._deviations = (torch.tensor(each)[:, None, None, None] for each in (MEANS, DEVIATIONS))

    def _run(self, half: Any, x: Tensor) -> Any:
        batch = x[None].to(self._device.place, self._device.dtype)
        return tiled_if_needed(self.vae, half, self._device, self._allowance, batch)


class FaceEncoder(_Half):
    unused = ("decoder", "post_quant_conv")

    def __call__(self, picture: Image.Image) -> Tensor:
        """[channels, 1, rows, columns], on the host."""
        posterior = self._run(self.vae.encode, from_picture(picture, self._device)[:, None]).latent_dist
        return (posterior.mode()[0].float().cpu() - self._means) / self._deviations


class VideoDecoder(_Half):
    unused = ("encoder", "quant_conv")

    def __call__(self, latents: Tensor) -> np.ndarray:
        """From [channels, times, rows, columns] to [frames, height, width, 3] bytes."""
        decoded = self._run(self.vae.decode, latents * self._deviations + self._means).sample[0]
        return np.stack([to_pixels(frame, "video") for frame in decoded.unbind(1)])
