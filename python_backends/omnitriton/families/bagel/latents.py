"""The VAE's latents to the transformer's rows. Times run from 1, pure noise, to 0."""

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.families.bagel.config import LATENT_SIDE, Config
from omnitriton.layers.timesteps import time_embedder
from omnitriton.layers.weights import Weights


class LatentEmbedder:
    def __init__(self, weights: Weights, config: Config) -> None:
        width = config.llm.hidden_size
        self._device = weights.device
        self._into = (weights / "vae2llm").affine(width, config.token_channels)
        self._time = time_embedder(weights / "time_embedder", width, F.silu)
        positions = weights.take("latent_pos_embed.pos_embed", LATENT_SIDE**2, width)
        self._positions = weights.kept(positions).unflatten(0, (LATENT_SIDE, LATENT_SIDE))

    def __call__(self, tokens: Tensor, time: float) -> Tensor:
        """From a grid of tokens to [tokens, width]."""
        device = self._device
        rows, columns, _ = tokens.shape
        x = device.ops.product(tokens.flatten(0, 1).to(device.place, device.dtype), self._into)
        x += self._time(device.zeros(1, dtype=torch.float32) + time)
        return x.add_(self._positions[:rows, :columns].flatten(0, 1))
