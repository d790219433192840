"""Wan's DiT blocks on our operations. diffusers' modules keep the weights, for adapters and the step cache."""

from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from omnitriton.kernels.operands import Linear
from omnitriton.kernels.packing import GATE, SCALE
from omnitriton.layers.projection import Projection
from omnitriton.ops.plain import PlainOps

# In order of choice. cuDNN's is written for Hopper, and a video's many steps repay its planning for each new length.
ATTENTION = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def can_fuse(model: Any) -> bool:
    """All but those that also attend to a picture through CLIP, and VACE."""
    is_wan = type(model).__name__ == "WanTransformer3DModel"
    return is_wan and model.config.cross_attn_norm and model.config.added_kv_proj_dim is None


def fuse(model: Any, ops: PlainOps) -> None:
    blocks = _Blocks(ops)
    forward = model.forward
    model.forward = wraps(forward)(partial(blocks.run_model, forward))
    for block in model.blocks:
        block.forward = wraps(block.forward)(partial(blocks.run_block, block))


def use_channels_last(vae: nn.Module) -> None:
    """The layout that tensor cores take. Otherwise each convolution copies its input and its output."""
    for layer in vae.modules():
        if isinstance(layer, nn.Conv3d):
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last_3d)


class _Blocks:
    """Owns the noise levels of the pass that is under way. One thread at a time runs the model.

    TI2V gives each token a level. There are two at most, so a block works out its modulations once for each.
    """

    def __init__(self, ops: PlainOps) -> None:
        self._ops = ops
        self._levels: Tensor | None = None  # each token's, as an index into the next
        self._examples: Tensor | None = None  # a token of each level

    def run_model(self, forward: Any, hidden_states: Tensor, timestep: Tensor, *more: Any, **named: Any) -> Any:
        self._levels = None
        if timestep.ndim == 2:
            distinct, levels = timestep.flatten().unique(return_inverse=True)
            if len(distinct) == 1:
                timestep = timestep[:, 0]
            else:
                self._levels = levels.int()
                self._examples = (levels == torch.arange(len(distinct), device=levels.device)[:, None]).int().argmax(1)
        with sdpa_kernel(ATTENTION, set_priority=True):
            return forward(hidden_states, timestep, *more, **named)

    def run_block(
        self, block: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Any
    ) -> Tensor:
        batch, tokens, _ = hidden_states.shape
        if self._levels is None:
            levels = torch.arange(batch * tokens, dtype=torch.int32, device=temb.device) // tokens
        else:
            levels = self._levels
            temb = temb.flatten(0, 1)[self._examples]
        first, second = _modulations(block, temb)
        modulate = partial(self._ops.modulate, groups=levels, eps=block.norm1.eps)
        x, normed = modulate(hidden_states.flatten(0, 1), None, first, 0)
        x, normed = modulate(x, self._attend(block.attn1, normed, normed, batch, rotary_emb), first, 1)
        x, normed = modulate(
            x, self._attend(block.attn2, normed, encoder_hidden_states.flatten(0, 1), batch), second, 1
        )
        return modulate(x, _feed_forward(self._ops, block.ffn, normed), second, 2)[0].view_as(hidden_states)

    def _attend(self, attention: Any, x: Tensor, source: Tensor, batch: int, rotation: Any = None) -> Tensor:
        queries = attention.to_q(x)
        keys = attention.to_k(source)
        for each, norm in ((queries, attention.norm_q), (keys, attention.norm_k)):
            self._ops.row_norm_rope(each, norm.weight, norm.eps, rotation)
        shape = batch, -1, attention.heads, queries.shape[1] // attention.heads
        q, k, v = (each.view(shape).transpose(1, 2) for each in (queries, keys, attention.to_v(source)))
        return attention.to_out[0](F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(len(x), -1))


def _modulations(block: Any, temb: Tensor) -> tuple[Tensor, Tensor]:
    """`modulate` takes a block of two halves. This has three, and the middle one has a plain norm and no gate."""
    first = block.scale_shift_table + temb.float()
    second = first.clone()
    first[:, 3] = block.norm2.bias
    first[:, 3 + SCALE] = block.norm2.weight.float() - 1
    second[:, GATE] = 1
    return first, second


def _feed_forward(ops: PlainOps, mlp: Any, x: Tensor) -> Tensor:
    """The GELU joins one of the products, unless an adapter is wrapped around them."""
    up = mlp.net[0].proj
    down = mlp.net[2]
    if isinstance(down, Projection):
        return down(up(x), gelu="before")
    if isinstance(up, nn.Linear):
        return down(ops.gelu_product(x, Linear(up.weight, up.bias), tanh=True))
    return mlp(x)
