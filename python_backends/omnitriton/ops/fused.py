"""The operations as GPU kernels. None reads a tensor on the host, so a whole step can be one CUDA graph."""

import torch
from torch import Tensor

from omnitriton.kernels import attention as paged_attention
from omnitriton.kernels import (
    conv,
    encoder,
    experts,
    flow,
    hifigan,
    joint,
    linear,
    persistent,
    plans,
    quantised_linear,
    sampling,
)
from omnitriton.kernels.operands import CachedLayer, Conv, Epilogue, Experts, Linear, QuantisedMatrix, WholePass
from omnitriton.ops.plain import PlainOps


class FusedOps(PlainOps):
    """The `ops` of a CUDA device. It has no state, and launches on the calling thread's stream."""

    graphable = True

    tile_tokens = staticmethod(paged_attention.tile_tokens)
    history_parts = staticmethod(paged_attention.history_parts)
    attention = staticmethod(paged_attention.attention)
    short_attention = staticmethod(paged_attention.short_attention)
    embed = staticmethod(linear.embed)
    normalise = staticmethod(linear.normalise)
    swiglu = staticmethod(linear.gate)
    add_normalised = staticmethod(linear.add_normalised)
    sample = staticmethod(sampling.sample)
    normal_noise = staticmethod(sampling.normal_noise)
    mask_logits = staticmethod(sampling.mask_logits)

    layer_norm = staticmethod(encoder.layer_norm)
    segment_rows = staticmethod(encoder.tile_rows)
    segment_attention = staticmethod(encoder.segment_attention)
    rotate = staticmethod(encoder.rotate)

    adaptive_norm = staticmethod(flow.adaptive_norm)
    block_attention = staticmethod(flow.block_attention)
    mix_grouped = staticmethod(flow.mix_grouped)
    window_conv = staticmethod(hifigan.window_conv)
    snake = staticmethod(hifigan.snake)
    smooth_snake = staticmethod(hifigan.smooth_snake)

    modulate = staticmethod(joint.modulate)
    qk_norm_rope = staticmethod(joint.qk_norm_rope)
    row_norm_rope = staticmethod(joint.row_norm_rope)
    joint_attention = staticmethod(joint.joint_attention)
    quantise = staticmethod(joint.quantise)

    def for_joint_attention(self, dtype: torch.dtype, head_width: int) -> PlainOps:
        return self if dtype.itemsize == 2 and head_width in (16, 32, 64, 128) else PlainOps()

    def whole_pass(self, layers: list[CachedLayer], head: Linear) -> WholePass | None:
        return persistent.PersistentPass(layers, head) if persistent.fits(layers, head) else None

    def linear(self, x: Tensor, layer: Linear, epilogue: Epilogue = "store", into: Tensor | None = None) -> Tensor:
        if layer.quantised is not None:
            return self._quantised(x, layer, layer.quantised, epilogue, into)
        if (plan := plans.choose(x, layer, epilogue)).kernel == "library":
            return super().linear(x, layer, epilogue, into)
        return linear.linear(x, layer, epilogue, into, plan)

    def _quantised(
        self, x: Tensor, layer: Linear, matrix: QuantisedMatrix, epilogue: Epilogue, into: Tensor | None
    ) -> Tensor:
        if len(x) <= quantised_linear.MOST_ROWS:
            return quantised_linear.linear(x, layer, matrix, epilogue, into)
        widened = Linear(quantised_linear.widen(matrix, x.dtype), layer.bias)
        return super().linear(quantised_linear.inputs(x, matrix, layer.eps), widened, epilogue, into)

    def gelu_product(self, x: Tensor, layer: Linear, tanh: bool) -> Tensor:
        """The matrix library fuses the tanh form, which in bfloat16 differs from the other by less than rounding."""
        if x.is_cuda and layer.bias is not None and (tanh or x.dtype == torch.bfloat16):
            return torch._addmm_activation(layer.bias, x, layer.weight.T, use_gelu=True)
        return super().gelu_product(x, layer, tanh)

    def add_product(self, x: Tensor, layer: Linear, into: Tensor) -> Tensor:
        return into.addmm_(x, layer.weight.T) if layer.bias is None else super().add_product(x, layer, into)

    def add(self, x: Tensor, layer: Linear, into: Tensor, eps: float) -> Tensor | None:
        is_tiled = quantised_linear.FEW_ROWS < len(x) <= quantised_linear.MOST_ROWS
        if layer.quantised is not None and is_tiled and layer.bias is None and layer.eps is None:
            return quantised_linear.add_in_parts(x, layer.quantised, into, eps)
        if layer.quantised is not None or (plan := plans.choose(x, layer, "add")).split == 1:
            return super().add(x, layer, into, eps)
        return linear.add_in_parts(x, layer, into, eps, plan)

    def experts(self, x: Tensor, layer: Experts, slots: Tensor, into: Tensor, routers: Tensor | None = None) -> Tensor:
        return experts.experts(x, self.linear(x, layer.router, "logits"), layer, slots, into, routers)

    def conv(
        self, x: Tensor, layer: Conv, frames: Tensor, residual: Tensor | None = None, raw: Tensor | None = None
    ) -> Tensor:
        return conv.conv(x, layer, frames, residual, raw, plans.choose_conv(x, layer))

    def residual_unit(self, x: Tensor, wide: Conv, mix: Conv, frames: Tensor, residual: Tensor) -> Tensor:
        if plan := plans.choose_unit(x):
            return conv.residual_unit(x, wide, mix, frames, residual, plan)
        return super().residual_unit(x, wide, mix, frames, residual)
