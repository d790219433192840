"""One rank's part of the dit stage: its share of the layers, and of each prompt's keys and values.

All ranks call the same methods. Only rank 0 has the last argument, which it sends to the others on the device.
"""

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from omnitriton.families.hunyuan_image.config import Config
from omnitriton.families.hunyuan_image.dense import Member, Stretch, run_layers
from omnitriton.layers.decoder import Decoder, Variant
from omnitriton.layers.device import Device
from omnitriton.layers.shares import share
from omnitriton.layers.weights import Weights

Key = tuple[int, int]  # a request, and its branch


class Shard:
    def __init__(self, decoder: Decoder, config: Config) -> None:
        self._decoder, self._device, self._kv_heads = decoder, decoder.device, config.num_key_value_heads
        self._prompts: dict[Key, Tensor] = {}  # [layers, positions, 2, this rank's KV heads, width]

    def adopt(self, key: Key, length: int, cache: Tensor | None = None) -> None:
        """Starts a prompt with what another stage computed, which may be nothing."""
        shape = len(self._decoder.layers), length, 2, self._kv_heads, self._decoder.heads.width
        cache = self._shared(cache, *shape) if length else self._device.empty(*shape)
        self._prompts[key] = cache[:, :, :, share(self._kv_heads, self._device.split)]

    def extend(
        self, key: Key, source: Key, reused: int, places: np.ndarray, parts: list[Stretch], x: Tensor | None = None
    ) -> None:
        """Makes a prompt of the start of `source`, and `x` after it."""
        past, x = self._prompts[source][:, :reused], self._shared(x, len(places), self._decoder.width)
        kept: list[Tensor] = []
        run_layers(self._decoder, x, places, [Member(past, parts)], kept)
        self._prompts[key] = torch.cat([past, torch.stack(kept)], 1)

    def paint(self, keys: list[Key], places: list[np.ndarray], x: Tensor | None = None) -> Tensor:
        """The last layer's output for pictures that follow these prompts, each after a row for its time."""
        members = [
            Member(self._prompts[key], [Stretch(1, True), Stretch(len(own) - 1, False)])
            for key, own in zip(keys, places, strict=True)
        ]
        x = self._shared(x, sum(map(len, places)), self._decoder.width)
        return run_layers(self._decoder, x, np.concatenate(places), members)

    def forget(self, request: int, _: None = None) -> None:
        self._prompts = {key: kept for key, kept in self._prompts.items() if key[0] != request}

    def _shared(self, tensor: Tensor | None, *shape: int) -> Tensor:
        tensor = self._device.empty(*shape) if tensor is None else tensor
        if self._device.split.size > 1:
            dist.broadcast(tensor, 0)
        return tensor


def follow(device: Device, weights: Weights, config: Config, variant: Variant) -> Shard:
    return Shard(Decoder(weights.on(device), config, variant), config)
