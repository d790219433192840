"""A step's description, written on the host and sent to the device in one copy, to addresses that graphs rely on."""

import math
from collections.abc import Iterable

import numpy as np
import torch

from omnitriton.kernels.operands import PAGE, Layout
from omnitriton.ops.device import Device

Run = tuple[int, int, int]  # one sequence's tokens in a step: first index, end index, and its page 0 in `pages`


class InputBuffer:
    """One array that the host writes and a graph reads."""

    def __init__(self, device: Device, *shape: int, dtype: torch.dtype) -> None:
        self.device = device.zeros(*shape, dtype=dtype)
        self._source = device.pinned(*shape, dtype=dtype)
        self._sent = device.signal()

    def send(self, parts: list[np.ndarray], rows: int = 0) -> None:
        """Lays the parts end to end, and zeros after them up to `rows`."""
        self._sent.wait()
        host = self._source.numpy()
        end = sum(map(len, parts))
        np.concatenate(parts, out=host[:end], casting="same_kind")
        host[end:rows] = 0
        self.device[: max(end, rows)].copy_(self._source[: max(end, rows)], non_blocking=True)
        self._sent.queue()

    def send_ragged(self, rows: list[np.ndarray]) -> None:
        """Each is the start of a row, and the device fills in zeros."""
        self._sent.wait()
        self.device[: len(rows)].zero_()
        for at, row in enumerate(rows):
            source = self._source[at, : len(row)]
            source.numpy()[:] = row
            self.device[at, : len(row)].copy_(source, non_blocking=True)
        self._sent.queue()


class StepInputs:
    """Owns a step's pinned buffer and its copy on the device. Its runner's thread fills and sends them.

    Named int32 arrays, in `host` and in `device`. Every step has the three that make a `Layout`.
    """

    def __init__(self, device: Device, tokens: int, tiles: int, pages: int, **others: tuple[int, ...]) -> None:
        self.sizes = {"tokens": tokens, "tiles": tiles, "pages": pages, **others}
        shapes = {**others, "slots": (tokens,), "tiles": (tiles, 4), "pages": (pages,)}  # only some pages are sent
        starts = np.cumsum([0, *(-(-math.prod(shape) // 16) * 16 for shape in shapes.values())]).tolist()
        self._source = device.pinned(starts[-1], dtype=torch.int32)
        self.whole = device.zeros(starts[-1], dtype=torch.int32)  # all of `device`
        self._pages_at = starts[-2]
        self.host: dict[str, np.ndarray] = {}
        self.device: dict[str, torch.Tensor] = {}
        for (name, shape), start in zip(shapes.items(), starts, strict=False):
            self.host[name] = self._source[start : start + math.prod(shape)].view(shape).numpy()
            self.device[name] = self.whole[start : start + math.prod(shape)].view(shape)

    def send(self, runs: Iterable[Run], pages: np.ndarray, tile_tokens: int) -> None:
        """Lays the runs' tokens end to end, marks the rest as padding, and starts the copy."""
        host = self.host
        tiles: list[int] = []
        places: list[int] = []
        for start, end, table in runs:
            if end == start + 1:  # as nearly all are
                tiles += len(places), 1, start, table
                places.append(table * PAGE + start)
                continue
            for at in range(start, end, tile_tokens):
                tiles += len(places) + at - start, min(tile_tokens, end - at), at, table
            places += range(table * PAGE + start, table * PAGE + end)
        page, within = np.divmod(np.array(places, np.int64), PAGE)
        host["slots"][:] = -1
        host["tiles"][:] = 0
        host["slots"][: len(places)] = pages[page] * PAGE + within
        host["pages"][: len(pages)] = pages
        host["tiles"].ravel()[: len(tiles)] = tiles
        used = self._pages_at + len(pages)
        self.whole[:used].copy_(self._source[:used], non_blocking=True)

    def layout(self, tokens: int, sequences: int, tile_tokens: int, parts: int = 1) -> Layout:
        """For a step of at most this many tokens and sequences."""
        tiles = min(tokens, tokens // tile_tokens + sequences)
        slots = self.device["slots"][:tokens]
        pages = self.device["pages"]
        encoder_slots = self.device["encoder_slots"][:tiles] if "encoder_slots" in self.device else None
        lengths = self.device["lengths"][:tiles] if "lengths" in self.device else None
        routers = self.device["routers"][:tokens] if "routers" in self.device else None
        return Layout(
            slots, self.device["tiles"][:tiles], pages, tile_tokens, False, parts, encoder_slots, lengths, routers
        )
