"""What repetition-aware sampling looks back on."""

import torch
from torch import Tensor

from omnitriton.engine.generation import Generation
from omnitriton.kernels.operands import SamplerColumn
from omnitriton.ops.device import Device


class RecentCodes:
    """Owns a ring of each slot's latest first codes, by step. The steps before `first` are left out."""

    def __init__(self, device: Device, slots: int, window: int, first: int = 0) -> None:
        self._rings = device.zeros(slots + 1, window, dtype=torch.int32)
        self._window = window
        self._first = first

    def admit(self, generation: Generation) -> None:
        recent = [-1] * self._window
        for step in range(self._first, len(generation.history))[-self._window :]:
            recent[step % self._window] = generation.history[step]
        self._rings[generation.slot].copy_(torch.tensor(recent, dtype=torch.int32), non_blocking=True)

    def settle(self, sampler_rows: Tensor, code: Tensor, other: Tensor, repeats: float) -> None:
        """A `code` that is there `repeats` times becomes the `other`, unless its row is greedy. The result is kept."""
        slots = sampler_rows[:, SamplerColumn.SLOT].long()
        steps = sampler_rows[:, SamplerColumn.STEP].long()
        repeated = (self._rings[slots] == code[:, None]).sum(1) >= repeats
        code.copy_(torch.where(repeated & (sampler_rows[:, SamplerColumn.TEMPERATURE] != 0), other, code))
        self._rings[slots, steps % self._window] = torch.where(steps < self._first, -1, code)
