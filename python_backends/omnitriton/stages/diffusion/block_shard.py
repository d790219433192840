"""One rank's part in a pass through our own blocks.

With `cfg_parallel_size` 2, half of the ranks take every other sequence, which parts a prompt from its negative.
With `ulysses_degree`, the ranks of a half divide its rows.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from omnitriton.kernels.packing import Packing, Rows
from omnitriton.layers.joint_dit import JointBlocks, Member, lay_out, pack
from omnitriton.layers.projection import ProjectionContext
from omnitriton.layers.ulysses import Slice
from omnitriton.protocol.settings import Settings
from omnitriton.stages.diffusion.parallel import attempt


class BlockShard:
    """Owns this rank's rows of the step. Rank 0's engine thread runs it, and each other rank's main thread."""

    def __init__(self, settings: Settings, blocks: JointBlocks, projections: ProjectionContext) -> None:
        self._halves = settings.cfg_parallel_size
        self._degree = settings.ulysses_degree
        self._settings = settings
        self._blocks = blocks
        self._projections = projections
        self.sequences: list[Rows] = []  # of the whole step
        self._packing: Packing | None = None  # of this rank's rows, if it has any
        self._group: Any = None

    def join(self) -> None:
        self._half, self._place = divmod(dist.get_rank(), self._degree)
        self._group, _ = dist.new_subgroups(self._degree)

    def release(self) -> None:
        self._packing = None

    def step(
        self, x: Tensor, mods: Tensor, members: list[Member] | None, lora: str | None, lora_scale: float
    ) -> Tensor | None:
        """Without `members`, those of the last step."""
        self._projections.lora = lora
        self._projections.lora_scale = lora_scale
        if members:
            self.sequences = lay_out(members)
        if self._group is None:
            self._packing = pack(members) if members else self._packing
            return self._blocks(x, mods, self._packing)

        def work() -> None:
            if members:
                self._divide(members)
            if self._packing:
                out[self._rows] = self._blocks(x[self._rows], mods, self._packing)

        out = torch.zeros_like(x)
        if not attempt(work, self._settings, x.device):
            return None
        dist.all_reduce(out)
        return out

    def _divide(self, members: list[Member]) -> None:
        own = slice(self._half, None, self._halves)
        self._packing = None
        if not members[own]:
            return
        rows = [row for kind in ("text", "picture") for each in self.sequences[own] for row in getattr(each, kind)]
        kept = range(*(len(rows) * place // self._degree for place in (self._place, self._place + 1)))
        self._rows = torch.tensor(rows[kept.start : kept.stop], device=self._projections.place)
        whole = pack([each._replace(memory=[*map(self._own_heads, each.memory or ())]) for each in members[own]])
        self._packing = whole if self._degree == 1 else Slice.of(whole, kept, self._group)

    def _own_heads(self, memory: Tensor) -> Tensor:
        return memory.unflatten(1, (2, self._degree, -1))[:, :, self._place].flatten(1)
