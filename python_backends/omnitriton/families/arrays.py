"""Tensors to and from the arrays that messages carry."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from omnitriton.messages import Array, Media


def to_array(tensor: Tensor) -> Array:
    dtype: Any = str(tensor.dtype).removeprefix("torch.")
    return Array(dtype, tuple(tensor.shape), tensor.cpu().flatten().view(torch.uint8).numpy().tobytes())


def to_tensor(array: Array) -> Tensor:
    return torch.frombuffer(bytearray(array.data), dtype=getattr(torch, array.dtype)).view(array.shape)


def rotary_positions(length: int, media: list[Media]) -> np.ndarray | None:
    """[length, 3] for a prompt with these runs in it. Text counts up on all three axes, from where a run leaves off."""
    if not media:
        return None
    pieces, index, position, paired = [], 0, np.float32(0), False
    for run in [*media, None]:
        steps = np.ones((length if run is None else run.start) - index, np.float32)  # from each token to the next
        steps[:1] -= paired
        if paired := bool(run and run.paired):
            steps[-2] = 0
        pieces.append(position + (steps.cumsum() - steps).repeat(3).reshape(-1, 3))
        if run:
            pieces.append(position + steps.sum() + to_tensor(run.offsets).numpy())
            index, position = run.start + len(pieces[-1]), position + np.float32(steps.sum() + run.extent)
    return np.concatenate(pieces).reshape(length, 3)
