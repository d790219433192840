"""The Llama- and Qwen-style transformer over a paged cache: thinkers, talkers, code predictors and codecs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from omnitriton.errors import SetupError
from omnitriton.kernels.operands import Epilogue, Experts, Heads, Layout, Linear
from omnitriton.layers.device import Device, Split
from omnitriton.layers.plain import PlainOps
from omnitriton.layers.rotary import Rotary
from omnitriton.layers.shares import check_split, share
from omnitriton.layers.weights import ALL, Weights


@dataclass(frozen=True)
class Variant:
    """What an architecture fixes, and so leaves out of its config."""

    head_norms: bool = True
    gains_last: bool = False  # the head norms follow the rotation
    qkv_bias: bool = False
    layer_scales: bool = False
    window: int | None = None
    shared_expert: bool = False
    rotary_blocks: bool = False  # time, row and column each have one run of a head's frequencies


@dataclass(frozen=True)
class Layer:
    qkv: Linear
    heads: Heads
    out: Linear
    mlp: tuple[Linear, Linear] | Experts


def head_width(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


class Decoder:
    """`config` is a transformers config. Norm gains and layer scales are folded into the matrices as they load."""

    def __init__(self, weights: Weights, config: Any, variant: Variant) -> None:
        if config.hidden_act != "silu":
            raise SetupError(f"the activation {config.hidden_act} is not supported")
        self.device, self.width = weights.device, config.hidden_size
        if self.device.split != Split() and self.device.place.type != "meta":  # an inventory may be of another stage
            check_split(config, self.device.split, variant.shared_expert)
            portable = weights.on(Device(torch.device("cpu"), torch.float32, PlainOps()))
            self.recipe = portable, config, variant  # for the other ranks
        self.layers = [_layer(weights / "layers" / at, config, variant, at) for at in range(config.num_hidden_layers)]
        self.norm = weights.take("norm.weight", self.width), config.rms_norm_eps
        self.heads = self.layers[0].heads
        self.rotary = Rotary(config, self.heads.width, self.device.place, variant.rotary_blocks)

    @property
    def bytes_per_position(self) -> int:
        return len(self.layers) * 2 * self.heads.kv_count * self.heads.width * self.device.dtype.itemsize

    def new_cache(self, slots: int) -> list[Tensor]:
        return list(self.device.empty(len(self.layers), slots, 2, self.heads.kv_count, self.heads.width))

    def __call__(self, x: Tensor, rope: Tensor, cache: list[Tensor], layout: Layout) -> Tensor:
        """Updates `x` [tokens, width] in place. The final norm is left to whatever reads it."""
        normed = None
        for index in range(len(self.layers)):
            normed = self.run_layer(index, x, rope, cache, layout, normed)
        return x

    def run_layer(
        self, index: int, x: Tensor, rope: Tensor, cache: list[Tensor], layout: Layout, normed: Tensor | None = None
    ) -> Tensor | None:
        """`normed` is `x` normalised, if the layer before returned that. It saves a kernel."""
        ops, layer = self.device.ops, self.layers[index]
        mixed = ops.attention(self._read(x, normed, layer.qkv, "store"), layer.heads, rope, cache[index], layout)
        return self.finish_layer(layer, x, mixed, layout.slots)

    def finish_layer(self, layer: Layer, x: Tensor, mixed: Tensor, slots: Tensor) -> Tensor | None:
        """All that follows attention, whose output is `mixed`. A token with a negative slot is padding."""
        ops = self.device.ops
        normed = self._add(x, lambda into: ops.add(mixed, layer.out, into, self.norm[1]))
        if isinstance(mlp := layer.mlp, Experts):
            self._add(x, lambda into: ops.experts(x, mlp, slots, into))
            return None
        inner = self._read(x, normed, mlp[0], "swiglu")
        return self._add(x, lambda into: ops.add(inner, mlp[1], into, self.norm[1]))

    def _add(self, x: Tensor, add_to: Callable[[Tensor], Tensor | None]) -> Tensor | None:
        """Every rank adds its share of a branch to `x`."""
        if self.device.split.size == 1:
            return add_to(x)
        add_to(total := torch.zeros_like(x) if self.device.split.rank else x)
        dist.all_reduce(total)
        x.copy_(total)
        return None

    def _read(self, x: Tensor, normed: Tensor | None, layer: Linear, epilogue: Epilogue) -> Tensor:
        if normed is None:
            return self.device.ops.linear(x, layer, epilogue)
        return self.device.ops.linear(normed, Linear(layer.weight, layer.bias), epilogue)

    def final_norm(self, x: Tensor) -> Tensor:
        return self.device.ops.normalise(x, self.norm[1]) * self.norm[0]


def _layer(weights: Weights, config: Any, variant: Variant, index: int) -> Layer:
    width, eps, head, attention = config.hidden_size, config.rms_norm_eps, head_width(config), weights / "self_attn"
    sizes = {"q": config.num_attention_heads * head} | dict.fromkeys("kv", config.num_key_value_heads * head)
    biased, split = getattr(config, "attention_bias", False), weights.device.split
    parts = {name: (share(size // head, split, head),) for name, size in sizes.items()}

    def scaled(name: str, weight: Tensor, bias: Tensor | None = None) -> Linear:
        if not variant.layer_scales:
            return weights.linear(weight, bias)
        scale = weights.take(f"{name}_layer_scale.scale", width)
        return weights.linear(weight * scale[:, None], None if bias is None else bias * scale)

    qkv = weights.linear(
        torch.cat(
            [attention.take(f"{name}_proj.weight", size, width, part=parts[name]) for name, size in sizes.items()]
        ),
        torch.cat([attention.take(f"{name}_proj.bias", size, part=parts[name]) for name, size in sizes.items()])
        if biased or variant.qkv_bias
        else None,
        (weights.take("input_layernorm.weight", width), eps),
    )
    gains = torch.stack([attention.take(f"{name}_norm.weight", head) for name in "qk"]) if variant.head_norms else None
    counts = config.num_attention_heads // split.size, max(1, config.num_key_value_heads // split.size)
    heads = Heads(*counts, head, variant.window, gains, eps, variant.gains_last)
    out_bias = attention.take("o_proj.bias", width) if biased and not split.rank else None
    out = scaled("self_attn", attention.take("o_proj.weight", width, sizes["q"], part=(ALL, *parts["q"])), out_bias)
    norm = weights.take("post_attention_layernorm.weight", width), eps
    if variant.shared_expert or _is_sparse(config, index):
        return Layer(qkv, heads, out, _experts(weights / "mlp", config, variant, norm))
    up, down = _mlp(weights / "mlp", width, config.intermediate_size)
    return Layer(qkv, heads, out, (weights.linear(up, norm=norm), scaled("mlp", down)))


def _is_sparse(config: Any, index: int) -> bool:
    if not getattr(config, "num_experts", 0):
        return False
    return index not in (config.mlp_only_layers or ()) and (index + 1) % config.decoder_sparse_step == 0


def _alternate(gate: Tensor, up: Tensor) -> Tensor:
    return torch.stack([gate, up], -2).flatten(-3, -2)


def _mlp(weights: Weights, width: int, inner: int) -> tuple[Tensor, Tensor]:
    own = share(inner, weights.device.split)
    gate, up = (weights.take(f"{name}_proj.weight", inner, width, part=(own,)) for name in ("gate", "up"))
    return _alternate(gate, up), weights.take("down_proj.weight", width, inner, part=(ALL, own))


def _experts(weights: Weights, config: Any, variant: Variant, norm: tuple[Tensor, float]) -> Experts:
    count, width, inner = config.num_experts, config.hidden_size, config.moe_intermediate_size
    router, split = weights.take("gate.weight", count, width), weights.device.split
    which, rows = (share(count, split), ALL) if split.by_expert else (ALL, share(inner, split))
    up = _alternate(
        *(
            weights.stack(f"experts.{{}}.{name}_proj.weight", count, inner, width, part=(which, rows))
            for name in ("gate", "up")
        )
    )
    down = weights.stack("experts.{}.down_proj.weight", count, width, inner, part=(which, ALL, rows))
    here, _, inner = down.shape
    if variant.shared_expert:  # cut into pieces of the routed experts' size, so that the same kernels run it
        shared_up, shared_down = _mlp(weights / "shared_expert", width, config.shared_expert_intermediate_size)
        padding = -shared_down.shape[1] % inner
        up = torch.cat([up, F.pad(shared_up, (0, 0, 0, 2 * padding)).view(-1, 2 * inner, width)])
        down = torch.cat([down, F.pad(shared_down, (0, padding)).view(width, -1, inner).transpose(0, 1)])
        router = torch.cat([router, weights.take("shared_expert_gate.weight", 1, width)])
    return Experts(
        weights.linear(router, norm=norm),
        up.mul_(norm[0]),
        down,
        top_k=config.num_experts_per_tok,
        shared=len(up) - here,
        renormalise=config.norm_topk_prob,
        counts=weights.device.zeros(len(up), dtype=torch.int32),
        first=which.start or 0,
    )
