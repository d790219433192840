"""The way back from latents, through diffusers' AutoencoderKL."""

import numpy as np
import torch
from diffusers import AutoencoderKL
from torch import Tensor

from omnitriton.families.mammoth.config import Config
from omnitriton.layers.weights import Weights
from omnitriton.stages.diffusion.output import to_pixels
from omnitriton.stages.diffusion.vae import tiled_if_needed


class VaeDecoder:
    """Owns the decoder's weights. The vae stage's side thread runs it."""

    def __init__(self, weights: Weights, config: Config, allowance: int | None = None) -> None:
        self._device = weights.device
        self._allowance = allowance
        with torch.device("meta"):
            self._vae = AutoencoderKL.from_config(config.gen_vae_config)
        self._vae.encoder = None
        self._vae.quant_conv = None
        (weights / "gen_vae").assign(self._vae)

    def __call__(self, latents: Tensor) -> np.ndarray:
        config = self._vae.config
        latents = latents / (config.scaling_factor or 1) + (config.shift_factor or 0)
        batch = latents[None].to(self._device.place, self._device.dtype)
        return to_pixels(tiled_if_needed(self._vae, self._vae.decode, self._device, self._allowance, batch).sample[0])
