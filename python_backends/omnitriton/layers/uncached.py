"""A decoder's layers over whole sequences, with no KV cache."""

from typing import Any

import torch
from torch import Tensor

from omnitriton.layers.decoder import Decoder, DecoderVariant
from omnitriton.layers.weights import Weights


class ShortTransformer:
    """For many sequences of one short length, in which every token sees every other, as inside a talker's step."""

    def __init__(
        self, weights: Weights, config: Any, variant: DecoderVariant, length: int, rotates: bool = True
    ) -> None:
        self._decoder = Decoder(weights.unsplit(), config, variant)
        self.norm = self._decoder.norm
        self._rope = _rope(self._decoder, length, rotates)

    def __call__(self, x: Tensor, positions: slice) -> Tensor:
        """Overwrites [..., length, width], and gives the rows at these positions. Their reader adds the final norm."""

        def wanted(rows: Tensor) -> Tensor:
            return rows.unflatten(0, (-1, len(self._rope)))[:, positions].flatten(0, 1).contiguous()

        return self._decoder.run_with(x.flatten(0, -2), self._attend, wanted)

    def _attend(self, qkv: Tensor, layer: int) -> Tensor:
        return self._decoder.device.ops.short_attention(qkv, self._decoder.layers[layer].heads, self._rope)


class SlidingTransformer:
    """For one sequence of any length, such as a clip's frames. Its attention is causal, within the variant's window."""

    def __init__(self, weights: Weights, config: Any, variant: DecoderVariant) -> None:
        self._decoder = Decoder(weights, config, variant)

    def __call__(self, x: Tensor) -> Tensor:
        """[length, width], through the final norm."""
        decoder = self._decoder
        rope = _rope(decoder, len(x), rotates=True)
        positions = torch.arange(len(x), device=x.device)
        age = positions[:, None] - positions
        visible = (age >= 0) & (age < (decoder.heads.window or len(x)))

        def attend(qkv: Tensor, layer: int) -> Tensor:
            return decoder.device.ops.masked_attention(qkv, decoder.layers[layer].heads, rope, visible)

        return decoder.final_norm(decoder.run_with(x.clone(memory_format=torch.contiguous_format), attend))


def _rope(decoder: Decoder, length: int, rotates: bool) -> Tensor:
    positions = torch.arange(length, dtype=torch.float32, device=decoder.device.place) * rotates
    return decoder.rotary(positions[:, None].expand(-1, 3))
