"""Latents to the backbone's rows, and its output to a flow. Times run from 1000, pure noise, to 0."""

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.families.hunyuan_image.config import Config
from omnitriton.layers.blocks import chain, conv, group_norm, linear
from omnitriton.layers.timesteps import time_embedder
from omnitriton.layers.weights import Weights

EPS = 1e-5
SQUARE = (3, 3)


class PatchesIn:
    def __init__(self, weights: Weights, config: Config) -> None:
        width = config.hidden_size
        inner = config.patch_embed_hidden_dim
        self._time_row = time_embedder(weights / "timestep_emb", width, F.gelu)
        self._time = time_embedder(weights / "time_embed", width, F.gelu)
        self._first = conv(weights / "patch_embed.model.0", config.vae.latent_channels, inner, SQUARE)
        self._block = _Residual(weights / "patch_embed.model.1", inner, width, width)
        self._dtype = weights.device.dtype

    def __call__(self, latents: Tensor, time: Tensor) -> Tensor:
        """From [channels, rows, columns] and [1]: a row for the time, and one for each latent."""
        patches = self._block(self._first(latents[None].to(self._dtype)), self._time(time))
        return torch.cat([self._time_row(time), patches[0].flatten(1).T])


class PatchesOut:
    def __init__(self, weights: Weights, config: Config) -> None:
        width = config.hidden_size
        inner = config.patch_embed_hidden_dim
        layers = weights / "final_layer.model"
        self._time = time_embedder(weights / "time_embed_2", width, F.gelu)
        self._block = _Residual(layers / 0, width, inner, width)
        last = conv(layers / "1.2", inner, config.vae.latent_channels, SQUARE)
        self._last = chain([group_norm(layers / "1.0", inner, EPS), F.silu, last])

    def __call__(self, x: Tensor, time: Tensor, grid: tuple[int, ...]) -> Tensor:
        """From [branches, the rows that `PatchesIn` gave, width], to [branches, channels, *grid] in float32."""
        return self._last(self._block(x[:, 1:].mT.unflatten(2, grid), self._time(time))).float()


class _Residual:
    def __init__(self, weights: Weights, inputs: int, outputs: int, time_width: int) -> None:
        first = conv(weights / "in_layers.2", inputs, outputs, SQUARE)
        self._first = chain([group_norm(weights / "in_layers.0", inputs, EPS), F.silu, first])
        self._norm = group_norm(weights / "out_layers.0", outputs, EPS)
        self._modulation = linear(weights / "emb_layers.1", time_width, 2 * outputs)
        self._second = conv(weights / "out_layers.3", outputs, outputs, SQUARE)
        self._skip = conv(weights / "skip_connection", inputs, outputs, (1, 1)) if inputs != outputs else chain([])

    def __call__(self, x: Tensor, time: Tensor) -> Tensor:
        scale, shift = self._modulation(F.silu(time))[..., None, None].chunk(2, 1)
        return self._skip(x) + self._second(F.silu(self._norm(self._first(x)) * (1 + scale) + shift))
