"""A DiT's linear layers: several joined into one product, with an adapter for each request, in FP8 if asked."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from omnitriton.ops.joint import JointOps
from omnitriton.protocol.errors import SetupError


@dataclass
class ProjectionContext:
    """What all of a model's projections share."""

    ops: JointOps
    place: torch.device  # where products run
    weight_device: torch.device  # where weights are kept
    fp8: bool = False
    lora: str | None = None  # for the step at hand
    lora_scale: float = 1.0


class Projection(nn.Module):
    """Owns the joined matrix and its LoRA adapters. It runs on the thread that steps its DiT.

    `parts` are linear layers of one input, which peft may have wrapped. Their outputs lie side by side.
    """

    def __init__(self, projections: ProjectionContext, *parts: Any, large: bool = False) -> None:
        """Only `large` ones are quantised: those with many rows, whose time goes on arithmetic."""
        super().__init__()
        self._projections = projections
        self.quantised = large and projections.fp8
        made_on = projections.place if self.quantised else projections.weight_device
        matrix = torch.cat([part.weight.detach().to(made_on) for part in parts])
        scales = None
        if self.quantised:
            matrix, scales = JointOps().quantise(matrix)
        biases = [part.bias.detach().to(projections.weight_device) for part in parts if part.bias is not None]
        self.matrix = nn.Parameter(matrix.to(projections.weight_device), requires_grad=False)
        self.bias = nn.Parameter(torch.cat(biases), requires_grad=False) if biases else None
        self._scales = None if scales is None else scales.T.to(projections.place)
        self.width = len(matrix)
        self._widens = self.quantised and not multiplies_fp8(projections.place)
        self._adapters = _adapters(parts, projections.place)

    def forward(self, x: Tensor, out: Tensor | None = None, gelu: Literal["before", "after"] | None = None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        adapters = self._adapters.get(self._projections.lora)
        if gelu == "after" and x.is_cuda and self.bias is not None and not (adapters or self.quantised):
            return torch._addmm_activation(self.bias, x, self.matrix.T, use_gelu=True)
        if gelu == "before" and (adapters or self._widens or not self.quantised):
            rows = F.gelu(rows, approximate="tanh")
            gelu = None
        y = self._quantised_product(rows, gelu == "before", out) if self.quantised else self._product(rows, out)
        for first, down, up in adapters or ():
            y[:, first : first + len(up)].addmm_(rows @ down.T, up.T, alpha=self._projections.lora_scale)
        return (F.gelu(y, approximate="tanh") if gelu == "after" else y).view(*x.shape[:-1], self.width)

    def _product(self, x: Tensor, out: Tensor | None) -> Tensor:
        if self.bias is None:
            return torch.mm(x, self.matrix.T, out=out)
        return torch.addmm(self.bias, x, self.matrix.T, out=out)

    def _quantised_product(self, x: Tensor, gelu: bool, out: Tensor | None) -> Tensor:
        assert self._scales is not None
        if self._widens:
            y = torch.mm(x, self.matrix.to(x.dtype).T, out=out).mul_(self._scales)
            return y if self.bias is None else y.add_(self.bias)
        small, scales = self._projections.ops.quantise(x.contiguous(), gelu)
        if x.is_cuda:
            return torch._scaled_mm(
                small, self.matrix.T, scales, self._scales, self.bias, out_dtype=x.dtype, use_fast_accum=True, out=out
            )
        y = small.float() @ self.matrix.float().T * scales * self._scales + (0 if self.bias is None else self.bias)
        return y.to(x.dtype) if out is None else out.copy_(y)


def multiplies_fp8(place: torch.device) -> bool:
    """An older card only keeps the weights in FP8. A CPU imitates a newer one."""
    return place.type != "cuda" or torch.cuda.get_device_capability(place) >= (8, 9)


def _adapters(parts: tuple[Any, ...], place: torch.device) -> dict[str | None, list[tuple[int, Tensor, Tensor]]]:
    """Each adapter's pairs of matrices, after the first column that the pair adds to."""
    found = defaultdict(list)
    first = 0
    for part in parts:
        if hasattr(part, "base_layer") and (not hasattr(part, "lora_A") or any(part.use_dora.values())):
            raise SetupError("loras: this model takes plain LoRA adapters, and not DoRA or LoKr")
        for name in getattr(part, "lora_A", ()):
            down = part.lora_A[name].weight
            up = part.lora_B[name].weight * part.scaling[name]
            found[name].append((first, *(each.detach().to(place, part.weight.dtype) for each in (down, up))))
        first += len(part.weight)
    return dict(found)


def project_all(module: nn.Module, projections: ProjectionContext) -> None:
    """Replaces every linear layer that is left."""
    for name, child in module.named_children():
        if isinstance(getattr(child, "base_layer", child), nn.Linear):
            setattr(module, name, Projection(projections, child))
        else:
            project_all(child, projections)
