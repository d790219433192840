"""Pictures to latents and back, through a checkpoint's VAE, and the vae stage that does the way back."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from omnitriton.ops.device import Device
from omnitriton.stages.context import StageContext
from omnitriton.stages.diffusion.components import Components
from omnitriton.stages.diffusion.output import DecodingWorker, to_pixels
from omnitriton.stages.diffusion.posterior import from_picture


def tiled_if_needed(
    vae: Any, half: Callable[..., Any], device: Device, allowance: int | None, *args: Any, **named: Any
) -> Any:
    """Encodes or decodes whole, if the card has room and the process stays within `allowance` bytes of it."""
    if vae.use_tiling:
        return half(*args, **named)
    try:
        with device.limited_to(allowance):
            return half(*args, **named)
    except torch.OutOfMemoryError:
        pass  # the second try comes once the error has let go of the first one's tensors
    vae.use_tiling = True
    try:
        return half(*args, **named)
    finally:
        vae.use_tiling = False


class Autoencoder:
    """Owns the VAE's weights. One side thread of its stage runs it.

    Latents are [channels, rows, columns], in the units that the DiT was trained on.
    """

    def __init__(self, components: Components, allowance: int | None = None) -> None:
        self._vae = components.load("vae").to(components.device.place)
        self._device = components.device
        config = self._vae.config
        self._vae.use_tiling = components.settings.vae_use_tiling
        self._allowance = allowance
        self._is_video = "temperal_downsample" in config  # a video VAE, for which a picture is one frame
        self.scale = 2 ** (len(config.temperal_downsample) if self._is_video else len(config.block_out_channels) - 1)
        self._mean, self._deviation = (
            torch.tensor(values, device=components.device.place)[:, None, None]
            for values in (config.latents_mean, config.latents_std)
        )
        self.channels = len(self._mean)

    def encode(self, picture: Image.Image, generator: torch.Generator | None = None) -> Tensor:
        """The likeliest latents, or with `generator` a sample."""
        posterior = self._run(self._vae.encode, from_picture(picture, self._device)).latent_dist
        latents = posterior.sample(generator) if generator else posterior.mode()
        return (latents.reshape(-1, *latents.shape[-2:]) - self._mean) / self._deviation

    def decode(self, latents: Tensor) -> np.ndarray:
        """[height, width, 3] bytes."""
        pixels = self._run(self._vae.decode, latents.to(self._device.place) * self._deviation + self._mean).sample
        return to_pixels(pixels.reshape(-1, *pixels.shape[-2:]))

    def _run(self, half: Callable[[Tensor], Any], x: Tensor) -> Any:
        x = (x[None, :, None] if self._is_video else x[None]).to(self._device.dtype)
        return tiled_if_needed(self._vae, half, self._device, self._allowance, x)


class VaeWorker(DecodingWorker):
    def __init__(self, context: StageContext) -> None:
        vae = Autoencoder(Components.open(context), context.plan.allowance("vae"))
        super().__init__(context, vae.decode, torch.zeros(vae.channels, 64, 64))
