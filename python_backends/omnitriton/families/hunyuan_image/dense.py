"""A prompt with pictures in it, as a dense pass takes it: its rows, their positions, and which see each other."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from omnitriton.layers.dense import Stretch, causal_stretches
from omnitriton.protocol.messages import Media
from omnitriton.stages.arrays import rotary_positions, to_tensor


def stretches(start: int, end: int, media: list[Media]) -> list[Stretch]:
    """A picture's first row holds its time, and is causal like text."""
    found = []
    for first, stop in [*((each.start + 1, each.start + each.vectors.shape[0]) for each in media), (end, end)]:
        found += causal_stretches(first - start)
        start = max(start, first)
        if stop > start:
            found.append(Stretch(stop - start, False))
            start = stop
    return found


def offsets(length: int, grids: Iterable[tuple[int, int, int]] = ()) -> np.ndarray:
    """Rotary positions [length, 3]. Each grid, as first index, rows and columns, is centred where text would be."""
    places = np.arange(length, dtype=np.float32).repeat(3).reshape(-1, 3)
    for start, rows, columns in grids:
        corner = start + (rows * columns - np.array([rows, columns])) // 2
        places[start : start + rows * columns, :2] = corner + np.indices((rows, columns)).reshape(2, -1).T
    return places


def positions(length: int, media: list[Media]) -> np.ndarray:
    found = rotary_positions(length, media)
    return offsets(length) if found is None else found


def embed(table: Tensor, ids: list[int], media: list[Media], start: int) -> Tensor:
    """The input rows from `start` on."""
    x = table[torch.tensor(ids, device=table.device)]
    for each in media:
        end = each.start + each.vectors.shape[0]
        if end > start:
            x[each.start : end] = to_tensor(each.vectors)[:, 0].to(x)
    return x[start:]
