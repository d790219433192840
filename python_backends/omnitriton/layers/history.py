"""Each stream's latest rows, for the layers of a streaming codec that look back and are no plain convolution."""

import torch
from torch import Tensor

from omnitriton.kernels.operands import Frame
from omnitriton.ops.device import Device


class Places:
    """Where the rows of a call belong, in a layer that has `rate` of them for each frame."""

    def __init__(self, frames: Tensor, rate: int) -> None:
        real = frames[:, Frame.LAST].flip(0).cumsum(0).flip(0) > 0  # padding follows the last chunk's end
        self.slots = torch.where(real, frames[:, Frame.SLOT].long(), -1).repeat_interleave(rate)
        within = torch.arange(rate, device=frames.device)
        self.positions = (frames[:, Frame.POSITION, None].long() * rate + within).flatten()

    def reaching(self, reach: int) -> Tensor:
        """[rows, reach + 1]: the positions that end with each row's own. Before a stream's start, negative."""
        return self.positions[:, None] + torch.arange(-reach, 1, device=self.positions.device)


class History:
    """Owns a ring of rows for each slot, and one more for padding. `length` is a chunk's most rows plus the reach."""

    def __init__(self, device: Device, slots: int, length: int, width: int, dtype: torch.dtype | None = None) -> None:
        self._rings = device.zeros(slots + 1, length, width, dtype=dtype)
        self._length = length
        self.slot_bytes = self._rings[0].nbytes

    def __call__(self, x: Tensor, places: Places, wanted: Tensor) -> Tensor:
        """Keeps `x` [rows, width], and gives its streams' rows at the positions `wanted` [rows, count]."""
        self._rings[places.slots, places.positions % self._length] = x
        return self._rings[places.slots[:, None], wanted % self._length]
