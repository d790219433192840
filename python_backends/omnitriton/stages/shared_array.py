"""Arrays that pass between stages in shared memory. A photo's vectors would fill 200 envelopes."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omnitriton.protocol.messages import Array, SharedMemory
from omnitriton.protocol.shared_memory import SharedFile, allow_many_files, opened

SMALLEST_CHARGE = 1 << 17
SMALL = 1 << 20  # bytes, up to which an array stays mapped
KEPT = 512  # such mappings


class SharedArray:
    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self._row_bytes = math.prod(shape[1:]) * dtype.itemsize
        self.bytes = shape[0] * self._row_bytes
        self.file = SharedFile(self.bytes)
        name: Any = str(dtype).removeprefix("torch.")
        self.array = Array(name, shape, shared=self.file.place)

    @classmethod
    def of(cls, tensor: Tensor) -> "SharedArray":
        shared = cls(tuple(tensor.shape), tensor.dtype)
        shared.write(np.arange(len(tensor)), tensor)
        return shared

    def write(self, rows: np.ndarray, values: Tensor) -> None:
        """`values` are on the host. Rows that are too short are followed by zeros."""
        data = values.flatten(1).view(torch.uint8).numpy()
        if data.shape[1] < self._row_bytes:
            data = np.pad(data, ((0, 0), (0, self._row_bytes - data.shape[1])))
        starts = [0, *np.flatnonzero(np.diff(rows) != 1) + 1]
        for start, end in zip(starts, [*starts[1:], len(rows)], strict=True):
            self.file.write(data[start:end].reshape(-1).data, int(rows[start]) * self._row_bytes)


def smallest_charge(budget: int) -> int:
    """What a cache of these must count for each at least, since each is an open file."""
    return max(SMALLEST_CHARGE, 2 * budget // allow_many_files())


def map_shared(place: SharedMemory, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Only the rows that are used are ever read. Small ones stay mapped, since each turn of a chat has them all."""
    small = math.prod(shape) * dtype.itemsize <= SMALL
    return (_map_and_keep if small else _map)(place, shape, dtype)


def _map(place: SharedMemory, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    with opened(place) as path:
        return torch.from_file(str(path), shared=False, size=math.prod(shape), dtype=dtype).view(shape)


_map_and_keep = lru_cache(KEPT)(_map)
