"""The Llama-style transformer over a paged cache: thinkers, talkers, code predictors and codecs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from omnitriton.kernels.operands import Epilogue, Experts, GroupedRouting, Heads, Layout, Linear, Matrix
from omnitriton.layers.matrices import combined, with_gain
from omnitriton.layers.rotary import FULL_ATTENTION, Rotary, RotaryByLayer, paired_order
from omnitriton.layers.sharding import check_split, share
from omnitriton.layers.weights import ALL, Weights
from omnitriton.ops.device import Device, Sharding
from omnitriton.ops.plain import PlainOps
from omnitriton.ops.quantised import dense
from omnitriton.protocol.errors import SetupError

# transformers' name for each gate's
ACTIVATIONS = {"swiglu": "silu", "geglu": "gelu_pytorch_tanh", "gelu": "gelu_pytorch_tanh"}
# For `Weights.spelt`, where a checkpoint has the names of Meta's own Llama code.
LLAMA_SPELLINGS = {
    **{f"self_attn.{name}_proj": f"attention.w{name}" for name in ("q", "k", "v", "qkv", "o")},
    "self_attn.": "attention.",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}

M = TypeVar("M", bound=Matrix)


@dataclass(frozen=True)
class DecoderVariant:
    """What an architecture fixes, and so leaves out of its config."""

    head_norms: bool = True
    gains_last: bool = False  # the head norms follow the rotation
    qkv_bias: bool = False
    layer_scales: bool = False
    window: int | None = None
    shared_expert: bool = False
    rotary_blocks: bool = False  # time, row and column each have one run of a head's frequencies
    full_layers: tuple[int, ...] = ()  # that have no window
    gate: Epilogue = "swiglu"  # with "gelu" there is none, and the MLP has biases
    gains_from_one: bool = False  # a norm's gain is one more than its saved weight
    branch_norms: bool = False  # each branch's output is normalised before it is added
    joined_projections: bool = False  # queries, keys and values are saved as one matrix, and so are gate and up
    joined_qkv: bool = False  # only the first three are
    adjacent_pairs: bool = False  # the rotation pairs each channel with the next
    branch_scale: float = 1  # of both branches of every layer
    final_norm: bool = True
    shared_gate: bool = True  # the shared expert has one
    routers: tuple[str, ...] = ()  # their names, for a `GroupedRouting`


@dataclass(frozen=True)
class Layer:
    qkv: Linear
    heads: Heads
    out: Linear
    mlp: tuple[Linear, Linear] | Experts
    branch_gains: tuple[Tensor | None, Tensor | None] = None, None  # of the norms after attention and the MLP


def head_width(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


class Decoder:
    """Owns this rank's share of the weights. The KV cache is its caller's, usually a runner on the engine thread.

    `config` is a transformers config. Norm gains and layer scales are folded into the matrices as they load.
    """

    attention_parity = math.inf  # the history over which a token's attention takes as much arithmetic as its matrices

    def __init__(self, weights: Weights, config: Any, variant: DecoderVariant) -> None:
        activation = getattr(config, "hidden_activation", None) or config.hidden_act
        if activation != ACTIVATIONS[variant.gate]:
            raise SetupError(f"the activation {activation} is not supported")
        self._gate = variant.gate
        self.device = weights.device
        self.width = config.hidden_size
        if self.device.split != Sharding() and self.device.place.type != "meta":  # meta weights may be another stage's
            check_split(config, self.device.split, variant.shared_expert)
            portable = weights.on(Device(torch.device("cpu"), torch.float32, PlainOps()))
            self.init_args = portable, config, variant  # what the other ranks build their decoders from
        self.layers = [_layer(weights / "layers" / at, config, variant, at) for at in range(config.num_hidden_layers)]
        gain = _gain(weights / "norm", self.width, variant) if variant.final_norm else self.device.zeros(self.width) + 1
        self.norm = gain, config.rms_norm_eps
        self.heads = self.layers[0].heads
        self.attention_parity = _active_weights(self.layers[-1]) / (2 * self.heads.count * self.heads.width)
        self._rotary_by_layer = FULL_ATTENTION in config.rope_parameters
        self.rotary: Callable[[Tensor], Tensor] = (
            RotaryByLayer(config, self.heads.width, self.device.place)
            if self._rotary_by_layer
            else Rotary(config, self.heads.width, self.device.place, variant.rotary_blocks)
        )

    @property
    def bytes_per_position(self) -> int:
        return len(self.layers) * 2 * self.heads.kv_count * self.heads.width * self.device.dtype.itemsize

    @property
    def bytes_per_step_token(self) -> int:
        """Of the activations that are alive at once."""
        return max(map(_activations, self.layers)) * self.device.dtype.itemsize

    @property
    def widened_bytes(self) -> int:
        """Of the largest quantised matrix, when a large step has it whole."""
        mlps = [matrix for layer in self.layers if isinstance(layer.mlp, tuple) for matrix in layer.mlp]
        matrices = self.layers[0].qkv, self.layers[0].out, *mlps
        sizes = [each.weight.numel() for each in matrices if each.quantised is not None]
        return max(sizes, default=0) * self.device.dtype.itemsize

    def new_cache(self, slots: int) -> list[Tensor]:
        return list(self.device.empty(len(self.layers), slots, 2, self.heads.kv_count, self.heads.width))

    def __call__(self, x: Tensor, rope: Tensor, cache: list[Tensor], layout: Layout) -> Tensor:
        """Updates `x` [tokens, width] in place. The final norm is left to whatever reads it."""
        normed = None
        for index in range(len(self.layers)):
            normed = self.run_layer(index, x, rope, cache, layout, normed)
        return x

    def run_with(
        self, x: Tensor, attend: Callable[[Tensor, int], Tensor], wanted: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """As a call, with other attention: from a layer's queries, keys and values, and its index. No experts.

        `wanted` picks the rows to give back, which are all that the last layer finishes.
        """
        normed = None
        for index, layer in enumerate(self.layers):
            mixed = attend(self._read(x, normed, layer.qkv, "store"), index)
            if wanted and layer is self.layers[-1]:
                x = wanted(x)
                mixed = wanted(mixed)
            normed = self.finish_layer(layer, x, mixed)
        return x

    def run_layer(
        self, index: int, x: Tensor, rope: Tensor, cache: list[Tensor], layout: Layout, normed: Tensor | None = None
    ) -> Tensor | None:
        """`normed` is `x` normalised, if the layer before returned that. It saves a kernel."""
        ops = self.device.ops
        layer = self.layers[index]
        if self._rotary_by_layer:
            rope = rope[1 if layer.heads.window else 0]
        mixed = ops.attention(self._read(x, normed, layer.qkv, "store"), layer.heads, rope, cache[index], layout)
        return self.finish_layer(layer, x, mixed, layout.slots, layout.routers)

    def finish_layer(
        self, layer: Layer, x: Tensor, mixed: Tensor, slots: Tensor | None = None, routers: Tensor | None = None
    ) -> Tensor | None:
        """All that follows attention, whose output is `mixed`. A token with a negative slot is padding."""
        ops = self.device.ops
        normed = self._add_product(x, mixed, layer.out, layer.branch_gains[0])
        mlp = layer.mlp
        if isinstance(mlp, Experts):
            assert slots is not None
            self._add(x, lambda into: ops.experts(x, mlp, slots, into, routers))
            return None
        inner = self._read(x, normed, mlp[0], self._gate)
        return self._add_product(x, inner, mlp[1], layer.branch_gains[1])

    def _add_product(self, x: Tensor, source: Tensor, layer: Linear, gain: Tensor | None) -> Tensor | None:
        """With a `gain`, the ranks' shares are summed and normalised first."""
        ops = self.device.ops
        if gain is None:
            return self._add(x, lambda into: ops.add(source, layer, into, self.norm[1]))
        branch = ops.linear(source, layer)
        if self.device.split.size > 1:
            dist.all_reduce(branch)
        return ops.add_normalised(branch, gain, x, self.norm[1])

    def _add(self, x: Tensor, add_to: Callable[[Tensor], Tensor | None]) -> Tensor | None:
        """Every rank adds its share of a branch to `x`."""
        if self.device.split.size == 1:
            return add_to(x)
        total = torch.zeros_like(x) if self.device.split.rank else x
        add_to(total)
        dist.all_reduce(total)
        x.copy_(total)
        return None

    def _read(self, x: Tensor, normed: Tensor | None, layer: Linear, epilogue: Epilogue) -> Tensor:
        if normed is None:
            return self.device.ops.linear(x, layer, epilogue)
        return self.device.ops.linear(normed, replace(layer, eps=None), epilogue)

    def final_norm(self, x: Tensor) -> Tensor:
        return self.device.ops.normalise(x, self.norm[1]) * self.norm[0]


def _layer(weights: Weights, config: Any, variant: DecoderVariant, index: int) -> Layer:
    width = config.hidden_size
    eps = config.rms_norm_eps
    head = head_width(config)
    attention = weights / "self_attn"
    sizes = {"q": config.num_attention_heads * head} | dict.fromkeys("kv", config.num_key_value_heads * head)
    biased = getattr(config, "attention_bias", False)
    split = weights.device.split
    parts = {name: share(size // head, split, head) for name, size in sizes.items()}
    order = torch.arange(head).view(-1, 2).T.flatten() if variant.adjacent_pairs else paired_order(config, head)

    def scaled(name: str, weight: Matrix, bias: Tensor | None = None) -> Linear:
        if variant.layer_scales:
            scale = weights.take(f"{name}_layer_scale.scale", width)
        elif variant.branch_scale != 1:
            scale = weights.device.zeros(width) + variant.branch_scale
        else:
            return weights.linear(weight, bias)
        return weights.linear(dense(weight, scale.dtype) * scale[:, None], None if bias is None else bias * scale)

    def gain(name: str) -> Tensor:
        return _gain(weights / f"{name}_layernorm", width, variant)

    def joined(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if order is not None:
            q, k = (each.unflatten(0, (-1, head))[:, order].flatten(0, 1) for each in (q, k))
        return torch.cat([q, k, v])

    saved_as = "qkv" * (variant.joined_projections or variant.joined_qkv)
    has_bias = biased or variant.qkv_bias
    qkv_bias = joined(*_projections(attention.take, sizes, parts, "bias", (), saved_as)) if has_bias else None
    projections = _projections(attention.matrix, sizes, parts, "weight", (width,), saved_as)
    qkv = weights.linear(combined(joined, projections, weights.device.dtype), qkv_bias, (gain("input"), eps))
    gains = _head_gains(attention, config, variant) if variant.head_norms else None
    if gains is not None and order is not None:
        gains = gains[:, order]
    window = None if index in variant.full_layers else variant.window
    counts = config.num_attention_heads // split.size, max(1, config.num_key_value_heads // split.size)
    heads = Heads(*counts, head, window, gains, eps, variant.gains_last)
    out_bias = attention.take("o_proj.bias", width) if biased and not split.rank else None
    out = scaled("self_attn", attention.matrix("o_proj.weight", width, sizes["q"], part=(ALL, parts["q"])), out_bias)
    norm = gain("pre_feedforward" if variant.branch_norms else "post_attention"), eps
    if _is_sparse(config, index):
        return Layer(qkv, heads, out, _experts(weights / "mlp", config, variant, norm))
    if variant.gate == "gelu":
        widen = (weights / "mlp.up_proj").affine(config.intermediate_size, width, norm=norm)
        return Layer(qkv, heads, out, (widen, (weights / "mlp.down_proj").affine(width, config.intermediate_size)))
    up, down = _mlp(weights / "mlp", width, config.intermediate_size, variant.joined_projections)
    branch_gains = (gain("post_attention"), gain("post_feedforward")) if variant.branch_norms else (None, None)
    return Layer(qkv, heads, out, (weights.linear(up, norm=norm), scaled("mlp", down)), branch_gains)


def other_mlp(weights: Weights, name: str, config: Any) -> tuple[Linear, Linear]:
    """One that a layer has under `name`, for some tokens to take in place of its own."""
    norm = weights.take("post_attention_layernorm.weight", config.hidden_size), config.rms_norm_eps
    up, down = _mlp(weights / name, config.hidden_size, config.intermediate_size)
    return weights.linear(up, norm=norm), weights.linear(down)


def _gain(weights: Weights, width: int, variant: DecoderVariant) -> Tensor:
    saved = weights.take("weight", width)
    return saved + 1 if variant.gains_from_one else saved


def _head_gains(attention: Weights, config: Any, variant: DecoderVariant) -> Tensor:
    """Attention divides its scores by the root of a head's width, so any other divisor goes into the query's gain."""
    head = head_width(config)
    q, k = (_gain(attention / f"{name}_norm", head, variant) for name in "qk")
    return torch.stack([q * math.sqrt(head / getattr(config, "query_pre_attn_scalar", head)), k])


def _projections(
    read: Callable[..., M], sizes: dict[str, int], parts: dict[str, slice], kind: str, shape: Sequence[int], joined: str
) -> list[M]:
    """This rank's rows of each one's weight or bias. With `joined`, they are saved end to end under that name."""
    if not joined:
        return [read(f"{name}_proj.{kind}", size, *shape, part=(parts[name],)) for name, size in sizes.items()]
    found = []
    first = 0
    for name, size in sizes.items():
        rows = range(first, first + size)[parts[name]]
        own = slice(rows.start, rows.stop)
        found.append(read(f"{joined}_proj.{kind}", sum(sizes.values()), *shape, part=(own,)))
        first += size
    return found


def _active_weights(layer: Layer) -> int:
    """That one token is multiplied by."""
    mlp = layer.mlp
    down = (mlp.top_k + mlp.shared) * mlp.down[0].shape.numel() if isinstance(mlp, Experts) else mlp[1].weight.numel()
    return layer.qkv.weight.numel() + layer.out.weight.numel() + 3 * down


def _activations(layer: Layer) -> int:
    """For one token."""
    mlp = layer.mlp
    width, inner = mlp.down.shape[1:] if isinstance(mlp, Experts) else mlp[1].weight.shape
    in_mlp = (mlp.top_k + mlp.shared) * (inner + width) if isinstance(mlp, Experts) else 3 * inner
    return 4 * width + 2 * layer.qkv.weight.shape[0] + in_mlp


def _is_sparse(config: Any, index: int) -> bool:
    if not getattr(config, "num_experts", 0):
        return False
    plain = getattr(config, "mlp_only_layers", None) or ()
    return index not in plain and (index + 1) % getattr(config, "decoder_sparse_step", 1) == 0


def _alternate(gate: Tensor, up: Tensor) -> Tensor:
    return torch.stack([gate, up], -2).flatten(-3, -2)


def _mlp(weights: Weights, width: int, inner: int, joined: bool = False) -> tuple[Matrix, Matrix]:
    own = share(inner, weights.device.split)
    sizes = {"gate": inner, "up": inner}
    halves = _projections(weights.matrix, sizes, dict.fromkeys(sizes, own), "weight", (width,), "gate_up" * joined)
    up = combined(_alternate, halves, weights.device.dtype)
    return up, weights.matrix("down_proj.weight", width, inner, part=(ALL, own))


def _experts(weights: Weights, config: Any, variant: DecoderVariant, norm: tuple[Tensor, float]) -> Experts:
    count = config.num_experts
    width = config.hidden_size
    inner = config.moe_intermediate_size
    router = torch.cat([weights.take(f"{name}.weight", count, width) for name in variant.routers or ["gate"]])
    split = weights.device.split
    which, rows = (share(count, split), ALL) if split.by_expert else (ALL, share(inner, split))
    dtype = weights.device.dtype
    halves = [
        weights.matrices(f"experts.{{}}.{name}_proj.weight", count, inner, width, part=(which, rows))
        for name in ("gate", "up")
    ]
    up = combined(_alternate, halves, dtype)
    del halves
    down = weights.matrices("experts.{}.down_proj.weight", count, width, inner, part=(which, ALL, rows))
    here, _, inner = down.shape
    if variant.shared_expert:  # cut into pieces of the routed experts' size, so that the same kernels run it
        shared_up, shared_down = _shared_pieces(weights / "shared_expert", config, inner, variant.shared_gate)
        up = combined(lambda *each: torch.cat(each), [up, shared_up], dtype)
        down = combined(lambda *each: torch.cat(each), [down, shared_down], dtype)
        gate = (
            weights.take("shared_expert_gate.weight", 1, width) if variant.shared_gate else router.new_zeros(1, width)
        )
        router = torch.cat([router, gate])
    return Experts(
        weights.linear(router, norm=norm),
        up.mul_(norm[0]) if isinstance(up, Tensor) else with_gain(up, norm[0]),
        down,
        top_k=config.num_experts_per_tok,
        shared=len(up) - here,
        renormalise=config.norm_topk_prob,
        counts=weights.device.zeros(len(up), dtype=torch.int32),
        first=which.start or 0,
        grouped=_grouped_routing(weights, config, variant.routers) if variant.routers else None,
    )


def _grouped_routing(weights: Weights, config: Any, routers: tuple[str, ...]) -> GroupedRouting:
    exact = weights.in_plain_ops(torch.float32)
    biases = torch.stack([exact.take(f"{name}.expert_bias", config.num_experts) for name in routers])
    return GroupedRouting(biases, config.n_group, config.topk_group, config.routed_scaling_factor)


def _shared_pieces(weights: Weights, config: Any, inner: int, gated: bool) -> tuple[Matrix, Matrix]:
    """One that is not `gated` gets a gate of zeros, whose sigmoid is a half. So it is doubled."""
    width = config.hidden_size
    plain = weights.on(replace(weights.device, quantisation=None))
    up, down = (dense(each, plain.device.dtype) for each in _mlp(plain, width, config.shared_expert_intermediate_size))
    padding = -down.shape[1] % inner
    up = F.pad(up, (0, 0, 0, 2 * padding)).view(-1, 2 * inner, width)
    down = F.pad(down if gated else 2 * down, (0, padding)).view(width, -1, inner).transpose(0, 1)
    return weights.quantised(up), weights.quantised(down)
