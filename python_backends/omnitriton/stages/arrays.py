"""Tensors to and from the arrays that messages carry."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from omnitriton.protocol.messages import Array, Media
from omnitriton.stages.shared_array import map_shared


def to_array(tensor: Tensor) -> Array:
    dtype: Any = str(tensor.dtype).removeprefix("torch.")
    return Array(dtype, tuple(tensor.shape), tensor.cpu().flatten().view(torch.uint8).numpy().tobytes())


def to_tensor(array: Array) -> Tensor:
    """A shared array's is not to be written."""
    if array.shared:
        return map_shared(array.shared, array.shape, getattr(torch, array.dtype))
    return torch.frombuffer(bytearray(array.data), dtype=getattr(torch, array.dtype)).view(array.shape)


def rotary_positions(length: int, media: list[Media]) -> np.ndarray | None:
    """[length, 3] for a prompt with these runs in it. Text counts up on all three axes, from where a run leaves off."""
    media = [run for run in media if not run.sequential]
    if not media:
        return None
    pieces = []
    index = 0
    position = np.float32(0)
    paired = False
    for run in [*media, None]:
        steps = np.ones((length if run is None else run.start) - index, np.float32)  # from each token to the next
        steps[:1] -= paired
        paired = bool(run and run.paired)
        if paired:
            steps[-2] = 0
        pieces.append(position + (steps.cumsum() - steps).repeat(3).reshape(-1, 3))
        if run:
            pieces.append(position + steps.sum() + to_tensor(run.offsets).numpy())
            index = run.start + len(pieces[-1])
            position = position + np.float32(steps.sum() + run.extent)
    return np.concatenate(pieces).reshape(length, 3)
