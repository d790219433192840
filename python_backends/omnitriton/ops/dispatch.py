"""Which implementation of the operations a device gets."""

import torch

from omnitriton.ops.onednn import OneDnnOps
from omnitriton.ops.plain import PlainOps
from omnitriton.protocol.lazy import lazy

FusedOps = lazy("omnitriton.ops.fused:FusedOps")  # a CPU build of torch has no kernel language


def select_ops(place: torch.device, dtype: torch.dtype) -> PlainOps:
    if place.type == "cuda":
        return FusedOps()
    if place.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return OneDnnOps()
    return PlainOps()
