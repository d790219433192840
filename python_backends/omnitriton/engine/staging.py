"""A step's description, written on the host and sent to the device in one copy, to addresses that graphs rely on."""

import math
from collections.abc import Iterable

import numpy as np
import torch

from omnitriton.kernels.operands import PAGE, Layout
from omnitriton.layers.device import Device

Run = tuple[int, int, int]  # one sequence's tokens in a step: first index, end index, and its page 0 in `pages`


def buckets(largest: int, smallest: int = 1) -> list[int]:
    """The sizes that get a graph: powers of two, from 16 on the sizes halfway between too, and `largest`."""
    powers = [1 << bit for bit in range(largest.bit_length())]
    sizes = {*powers, *(power * 3 // 2 for power in powers if power >= 16), largest}
    return sorted(size for size in sizes if min(smallest, largest) <= size <= largest)


def fit(size: int, sizes: list[int]) -> int:
    return next(bucket for bucket in sizes if bucket >= size)


class Staging:
    """Named int32 arrays, in `host` and in `device`. Every step has the three that make a `Layout`."""

    def __init__(self, device: Device, tokens: int, tiles: int, pages: int, **others: tuple[int, ...]) -> None:
        self.sizes = {"tokens": tokens, "tiles": tiles, "pages": pages, **others}
        shapes = {**others, "slots": (tokens,), "tiles": (tiles, 4), "pages": (pages,)}  # only some pages are sent
        starts = np.cumsum([0, *(-(-math.prod(shape) // 16) * 16 for shape in shapes.values())]).tolist()
        self._source = device.staging(starts[-1], dtype=torch.int32)
        self.whole = device.zeros(starts[-1], dtype=torch.int32)  # all of `device`
        self._pages_at = starts[-2]
        self.host: dict[str, np.ndarray] = {}
        self.device: dict[str, torch.Tensor] = {}
        for (name, shape), start in zip(shapes.items(), starts, strict=False):
            self.host[name] = self._source[start : start + math.prod(shape)].view(shape).numpy()
            self.device[name] = self.whole[start : start + math.prod(shape)].view(shape)

    def send(self, runs: Iterable[Run], pages: np.ndarray, tile_tokens: int) -> None:
        """Lays the runs' tokens end to end, marks the rest as padding, and starts the copy."""
        host, tiles = self.host, []
        places: list[int] = []
        for start, end, table in runs:
            for at in range(start, end, tile_tokens):
                tiles.append((len(places) + at - start, min(tile_tokens, end - at), at, table))
            places += range(table * PAGE + start, table * PAGE + end)
        page, within = np.divmod(np.array(places, np.int64), PAGE)
        host["slots"][:], host["tiles"][:] = -1, 0
        host["slots"][: len(places)], host["pages"][: len(pages)] = pages[page] * PAGE + within, pages
        host["tiles"][: len(tiles)] = np.array(tiles, np.int32).reshape(-1, 4)
        used = self._pages_at + len(pages)
        self.whole[:used].copy_(self._source[:used], non_blocking=True)

    def layout(self, tokens: int, sequences: int, tile_tokens: int, parts: int = 1) -> Layout:
        """For a step of at most this many tokens and sequences."""
        tiles = min(tokens, tokens // tile_tokens + sequences)
        slots, pages = self.device["slots"][:tokens], self.device["pages"]
        return Layout(slots, self.device["tiles"][:tiles], pages, tile_tokens, parts=parts)
