"""Sequence parallelism, with diffusers' exchanges: a rank has some of the rows, and in attention some of the heads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from diffusers.models import attention_dispatch as exchanges
from torch import Tensor

from omnitriton.kernels.packing import JointHeads, Packing


@dataclass(frozen=True)
class Slice(Packing):
    """A run of the rows of `whole`, whose memories hold this rank's heads alone."""

    whole: Packing
    ranks: Any  # the process group

    @classmethod
    def of(cls, whole: Packing, rows: range, ranks: Any) -> "Slice":
        own = slice(rows.start, rows.stop)
        text_rows = min(max(whole.text_rows - rows.start, 0), len(rows))
        # Copies, since the kernels are compiled for aligned addresses.
        return cls([], text_rows, whole.groups[own].clone(), whole.rope[own].clone(), whole.tiles, [], whole, ranks)

    def across(self, attend: Callable[[Tensor, Packing], Tensor], qkv: Tensor, heads: JointHeads) -> Tensor:
        by_head = qkv.view(1, len(qkv), 3, heads.count, heads.width).transpose(2, 3).flatten(3)
        gathered = exchanges.all_to_all_single_any_qkv_async(by_head, self.ranks)()[0]
        mixed = attend(gathered.unflatten(2, (3, -1)).transpose(1, 2).flatten(1).contiguous(), self.whole)
        by_head = mixed.view(1, len(mixed), -1, heads.width)
        return exchanges.all_to_all_single_any_o_async(by_head, self.ranks, Q_S_LOCAL=len(qkv))()[0].flatten(1)
