"""Pictures to latents and back, through a checkpoint's VAE, and the vae stage that does the way back."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from omnitriton.families.arrays import to_tensor
from omnitriton.families.drawing import files
from omnitriton.families.drawing.lane import LaneWorker
from omnitriton.families.drawing.parts import Parts
from omnitriton.messages import Files, Rendering
from omnitriton.worker import Port


class Autoencoder:
    """Latents are [channels, rows, columns], in the units that the DiT was trained on."""

    def __init__(self, parts: Parts) -> None:
        self._vae, self._device = parts.load("vae").to(parts.device.place), parts.device
        config, self._tiled = self._vae.config, parts.settings.vae_use_tiling
        self._films = "temperal_downsample" in config  # a video VAE, for which a picture is one frame
        self.scale = 2 ** (len(config.temperal_downsample) if self._films else len(config.block_out_channels) - 1)
        self._mean, self._deviation = (
            torch.tensor(values, device=parts.device.place)[:, None, None]
            for values in (config.latents_mean, config.latents_std)
        )
        self.channels = len(self._mean)

    def encode(self, picture: Image.Image, generator: torch.Generator | None = None) -> Tensor:
        """The likeliest latents, or with `generator` a draw."""
        pixels = torch.from_numpy(np.array(picture)).to(self._device.place).permute(2, 0, 1) / 127.5 - 1
        spread = self._run(self._vae.encode, pixels).latent_dist
        latents = spread.sample(generator) if generator else spread.mode()
        return (latents.reshape(-1, *latents.shape[-2:]) - self._mean) / self._deviation

    def decode(self, latents: Tensor) -> np.ndarray:
        """[height, width, 3] bytes."""
        pixels = self._run(self._vae.decode, latents.to(self._device.place) * self._deviation + self._mean).sample
        pixels = (pixels.reshape(-1, *pixels.shape[-2:]).float() * 127.5 + 127.5).clamp(0, 255)
        return pixels.round().byte().permute(1, 2, 0).contiguous().cpu().numpy()

    def _run(self, half: Callable[[Tensor], Any], x: Tensor) -> Any:
        """In tiles if the operator asks for that, or if the whole does not fit."""
        x = (x[None, :, None] if self._films else x[None]).to(self._device.dtype)
        if not self._tiled:
            self._vae.disable_tiling()
            try:
                return half(x)
            except torch.OutOfMemoryError:
                pass  # the second try comes once the error has let go of the first one's tensors
        self._vae.enable_tiling()
        return half(x)


class DecodingWorker(LaneWorker):
    takes = Rendering

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._vae = Autoencoder(parts)
        self.warm_up(lambda: self._vae.decode(torch.zeros(self._vae.channels, 64, 64)))

    def work(self, port: Port, opening: Rendering) -> None:
        pictures = [self._vae.decode(latents) for latents in to_tensor(opening.samples) if not port.closed]
        port.reply(Files("image", [files.png(pixels) for pixels in pictures]))
        port.finish()
