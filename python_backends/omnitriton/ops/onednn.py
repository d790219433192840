"""The operations for CPUs."""

import torch
from torch import Tensor

from omnitriton.kernels.operands import Linear
from omnitriton.ops.plain import PlainOps


class OneDnnOps(PlainOps):
    """For CPUs. With oneDNN's packed weights, a batch of eight costs little more than one row."""

    SMALLEST = 1 << 17  # below this, oneDNN's own overhead is more than it saves

    def matrix(self, weight: Tensor) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(weight, 8) if weight.numel() >= self.SMALLEST else weight

    def product(self, x: Tensor, layer: Linear) -> Tensor:
        if not layer.weight.is_mkldnn:
            return super().product(x, layer)
        return torch.ops.mkldnn._linear_pointwise(x, layer.weight, layer.bias, "none", [], "")

    def gelu_product(self, x: Tensor, layer: Linear, tanh: bool) -> Tensor:
        if not layer.weight.is_mkldnn:
            return super().gelu_product(x, layer, tanh)
        return torch.ops.mkldnn._linear_pointwise(x, layer.weight, layer.bias, "gelu", [], "tanh" if tanh else "none")
