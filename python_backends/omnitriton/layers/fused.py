"""The operations as GPU kernels. None reads a tensor on the host, so a whole step can be one CUDA graph."""

from torch import Tensor

from omnitriton.kernels import attention, conv, experts, linear, plans, sampling
from omnitriton.kernels.operands import Conv, Epilogue, Experts, Heads, Layout, Linear
from omnitriton.layers.plain import PlainOps


class FusedOps(PlainOps):
    graphable = True

    def tile_tokens(self, heads: Heads) -> int:
        return attention.tile_tokens(heads)

    def history_parts(self, heads: Heads, sequences: int) -> int:
        return attention.history_parts(heads, sequences)

    def embed(self, ids: Tensor, table: Tensor) -> Tensor:
        return linear.embed(ids, table)

    def normalise(self, x: Tensor, eps: float) -> Tensor:
        return linear.normalise(x, eps)

    def linear(self, x: Tensor, layer: Linear, epilogue: Epilogue = "store", into: Tensor | None = None) -> Tensor:
        if (plan := plans.choose(x, layer, epilogue)).kernel == "library":
            return super().linear(x, layer, epilogue, into)
        return linear.linear(x, layer, epilogue, into, plan)

    def add(self, x: Tensor, layer: Linear, into: Tensor, eps: float) -> Tensor | None:
        if (plan := plans.choose(x, layer, "add")).split == 1:
            return super().add(x, layer, into, eps)
        return linear.add_in_parts(x, layer, into, eps, plan)

    def attention(self, qkv: Tensor, heads: Heads, rope: Tensor, cache: Tensor, layout: Layout) -> Tensor:
        return attention.attention(qkv, heads, rope, cache, layout)

    def experts(self, x: Tensor, layer: Experts, slots: Tensor, into: Tensor) -> Tensor:
        return experts.experts(x, self.linear(x, layer.router, "logits"), layer, slots, into)

    def sample(self, logits: Tensor, draws: Tensor, seen: Tensor, bans: Tensor | None, out: Tensor, group: int) -> None:
        sampling.sample(logits, draws, seen, bans, out, group)

    def conv(
        self, x: Tensor, layer: Conv, frames: Tensor, residual: Tensor | None = None, raw: Tensor | None = None
    ) -> Tensor:
        return conv.conv(x, layer, frames, residual, raw, plans.choose_conv(x, layer))
