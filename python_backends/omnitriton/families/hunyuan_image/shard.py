"""One rank's part of the dit stage: its share of the layers, and of each prompt's keys and values."""

import numpy as np
import torch
from torch import Tensor

from omnitriton.families.hunyuan_image.config import Config
from omnitriton.layers.decoder import Decoder, DecoderVariant
from omnitriton.layers.dense import Member, Stretch, run_layers
from omnitriton.layers.sharding import share
from omnitriton.layers.weights import Weights
from omnitriton.ops.device import Device

Key = tuple[int, int]  # a request, and its branch


class Shard:
    def __init__(self, decoder: Decoder, config: Config) -> None:
        self._decoder = decoder
        self._device = decoder.device
        self._kv_heads = config.num_key_value_heads
        self._prompts: dict[Key, Tensor] = {}  # [layers, positions, 2, this rank's KV heads, width]

    def adopt(self, key: Key, cache: Tensor | None) -> None:
        """Starts a prompt with what another stage computed, which may be nothing."""
        if cache is None:
            cache = self._device.empty(len(self._decoder.layers), 0, 2, self._kv_heads, self._decoder.heads.width)
        self._prompts[key] = cache[:, :, :, share(self._kv_heads, self._device.split)]

    def extend(self, key: Key, source: Key, reused: int, places: np.ndarray, parts: list[Stretch], x: Tensor) -> None:
        """Makes a prompt of the start of `source`, and `x` after it."""
        past = self._prompts[source][:, :reused]
        kept: list[Tensor] = []
        run_layers(self._decoder, x, places, [Member(past, parts)], kept)
        self._prompts[key] = torch.cat([past, torch.stack(kept)], 1)

    def denoise(self, keys: list[Key], places: list[np.ndarray], x: Tensor) -> Tensor:
        """The last layer's output for pictures that follow these prompts, each after a row for its time."""
        members = [
            Member(self._prompts[key], [Stretch(1, True), Stretch(len(own) - 1, False)])
            for key, own in zip(keys, places, strict=True)
        ]
        return run_layers(self._decoder, x, np.concatenate(places), members)

    def forget(self, request: int) -> None:
        self._prompts = {key: kept for key, kept in self._prompts.items() if key[0] != request}


def follow(device: Device, weights: Weights, config: Config, variant: DecoderVariant) -> Shard:
    return Shard(Decoder(weights.on(device), config, variant), config)
