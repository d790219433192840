"""The decoder's layers over rows that include pictures, whose tokens all see each other. Every rank runs this.

The engine's attention is causal only. Here a sequence's keys and values are one tensor, with no pages.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.kernels.operands import Heads
from omnitriton.layers.decoder import Decoder
from omnitriton.ops.plain import rotate_heads

LONGEST_MASK = 2048  # causal rows in one call


class Stretch(NamedTuple):
    """Rows that see all before them. Unless they are causal, they see all of each other too."""

    rows: int
    causal: bool


class Member(NamedTuple):
    """One sequence of a pass."""

    past: Sequence[Tensor] | Tensor  # for each layer: [positions, 2, this rank's KV heads, width]
    stretches: list[Stretch]


def causal_stretches(rows: int) -> list[Stretch]:
    return [Stretch(min(LONGEST_MASK, rows - at), True) for at in range(0, rows, LONGEST_MASK)]


def run_layers(
    decoder: Decoder,
    x: Tensor,
    places: np.ndarray,
    members: list[Member],
    kept: list[Tensor] | None = None,
    finish: Callable[[int, Tensor], object] | None = None,
) -> Tensor:
    """Updates `x`, the members' rows end to end, in place. `kept` gets each layer's new keys and values.

    `finish` takes the place of `Decoder.finish_layer`. It is given the layer's index and its attention's output.
    """
    device = decoder.device
    counts = [sum(each.rows for each in member.stretches) for member in members]
    rope = decoder.rotary(torch.from_numpy(places).to(device.place))
    live = device.zeros(len(x), dtype=torch.int32)
    for index, layer in enumerate(decoder.layers):
        queries, entries = _split(device.ops.linear(x, layer.qkv), layer.heads, rope)
        mixed = [
            _attend(own, torch.cat([member.past[index], new]), member.stretches)
            for member, own, new in zip(members, queries.split(counts), entries.split(counts), strict=True)
        ]
        if finish:
            finish(index, torch.cat(mixed))
        else:
            decoder.finish_layer(layer, x, torch.cat(mixed), live)
        if kept is not None:
            kept.append(entries)
    return x


def _split(qkv: Tensor, heads: Heads, rope: Tensor) -> tuple[Tensor, Tensor]:
    qk, values = qkv.unflatten(1, (-1, heads.width)).split([heads.count + heads.kv_count, heads.kv_count], 1)
    qk = rotate_heads(qk, heads, rope)
    return qk[:, : heads.count], torch.stack([qk[:, heads.count :], values], 1)


def _attend(queries: Tensor, entries: Tensor, parts: list[Stretch]) -> Tensor:
    """`queries` are those of the last of `entries`."""
    # Not every fused attention takes fewer KV heads than query heads, and the unfused one needs gigabytes.
    keys, values = entries.repeat_interleave(queries.shape[1] // entries.shape[2], 2).permute(1, 2, 0, 3)[:, None]
    seen = len(entries) - len(queries)
    mixed = []
    for own, (rows, causal) in zip(queries.split([each.rows for each in parts]), parts, strict=True):
        mask = own.new_ones(rows, seen + rows, dtype=torch.bool).tril(seen) if causal and rows > 1 else None
        seen += rows
        out = F.scaled_dot_product_attention(own.transpose(0, 1)[None], keys[:, :, :seen], values[:, :, :seen], mask)
        mixed.append(out[0].transpose(0, 1).flatten(1))
    return torch.cat(mixed)
