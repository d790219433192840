"""The operations for CPUs."""

from dataclasses import replace

import torch
from torch import Tensor

from omnitriton.kernels.operands import Linear
from omnitriton.ops.plain import PlainOps
from omnitriton.ops.quantised import dense


class OneDnnOps(PlainOps):
    """For CPUs. With oneDNN's packed weights, a batch of eight costs little more than one row."""

    SMALLEST = 1 << 17  # below this, oneDNN's own overhead is more than it saves

    def prepared(self, layer: Linear) -> Linear:
        if layer.weight.numel() < self.SMALLEST:
            return layer
        layer = _widened(layer)
        return replace(layer, weight=torch.ops.mkldnn._reorder_linear_weight(layer.weight, 8))

    def with_half_weights(self) -> PlainOps:
        return HalfWeightOps() if "fbgemm" in torch.backends.quantized.supported_engines else self

    def product(self, x: Tensor, layer: Linear) -> Tensor:
        if not layer.weight.is_mkldnn:
            return super().product(x, layer)
        return torch.ops.mkldnn._linear_pointwise(x, layer.weight, layer.bias, "none", [], "")

    def gelu_product(self, x: Tensor, layer: Linear, tanh: bool) -> Tensor:
        if not layer.weight.is_mkldnn:
            return super().gelu_product(x, layer, tanh)
        return torch.ops.mkldnn._linear_pointwise(x, layer.weight, layer.bias, "gelu", [], "tanh" if tanh else "none")


class HalfWeightOps(PlainOps):
    """A decoding step's time goes on reading its matrices, so FBGEMM keeps them in float16, and adds in float32."""

    def prepared(self, layer: Linear) -> Linear:
        if layer.weight.numel() < OneDnnOps.SMALLEST:
            return layer
        layer = _widened(layer)
        packed = torch.ops.quantized.linear_prepack_fp16(layer.weight, layer.bias)
        return replace(layer, weight=layer.weight.to("meta"), packed=packed)

    def product(self, x: Tensor, layer: Linear) -> Tensor:
        if layer.packed is None:
            return super().product(x, layer)
        return torch.ops.quantized.linear_dynamic_fp16(x, layer.packed)


def _widened(layer: Linear) -> Linear:
    """Once, as it loads, since a CPU has no kernel that does it in registers."""
    if layer.quantised is None:
        return layer
    return replace(layer, weight=dense(layer.quantised, torch.float32), quantised=None)
