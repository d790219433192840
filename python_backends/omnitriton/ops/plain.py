"""The operations in plain PyTorch. They run anywhere, and they define what the fused kernels must compute."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.kernels.operands import (
    PAGE,
    CachedLayer,
    Conv,
    Epilogue,
    Experts,
    Frame,
    GroupedRouting,
    Heads,
    Layout,
    Linear,
    SamplerColumn,
    Segments,
    WholePass,
)
from omnitriton.ops.flow import FlowOps
from omnitriton.ops.joint import JointOps
from omnitriton.ops.noise import normal_noise
from omnitriton.ops.quantised import dense


class PlainOps(FlowOps, JointOps):
    """Layers reach every operation through their device's `ops`, which is this or a subclass.

    It has no state, so any thread may use it.
    """

    graphable = False  # some of these read tensors on the host, which a graph cannot capture

    def for_joint_attention(self, dtype: torch.dtype, head_width: int) -> "PlainOps":
        """The operations that can run a DiT block with such heads."""
        return self

    def prepared(self, layer: Linear) -> Linear:
        """In the form that `linear` is fastest with."""
        return layer

    def with_half_weights(self) -> "PlainOps":
        """The operations that keep a decoder's float32 matrices in 16 bits, where that is quicker."""
        return self

    def tile_tokens(self, heads: Heads) -> int:
        """The most tokens of one sequence that `attention` takes in one tile."""
        return 512

    def history_parts(self, heads: Heads, sequences: int) -> int:
        """`Layout.parts` for a decoding step with a long history."""
        return 1

    def whole_pass(self, layers: list[CachedLayer], head: Linear) -> WholePass | None:
        """None where there is no such operation for these layers. `CodePredictor` then runs them one by one."""
        return None

    def embed(self, ids: Tensor, table: Tensor) -> Tensor:
        """For [rows, parts] ids, the sum of each row's vectors. A negative id adds nothing."""
        return (F.embedding(ids.clamp(min=0), table) * (ids >= 0)[..., None]).sum(1)

    def normalise(self, x: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], eps=eps)

    def layer_norm(self, x: Tensor, branch: Tensor | None, gain: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        """Adds `branch` to `x` in place, and returns the norm of that. With no bias it is an RMS norm."""
        if branch is not None:
            x += branch
        return F.rms_norm(x, gain.shape, gain, eps) if bias is None else F.layer_norm(x, gain.shape, gain, bias, eps)

    def linear(self, x: Tensor, layer: Linear, epilogue: Epilogue = "store", into: Tensor | None = None) -> Tensor:
        """The product as it is, added to `into`, through a gate or GELU, or as float32 logits."""
        x = x if layer.eps is None else self.normalise(x, layer.eps)
        if into is not None:
            return self.add_product(x, layer, into)
        if epilogue == "gelu":
            return self.gelu_product(x, layer, tanh=True)
        y = self.product(x, layer)
        if epilogue == "geglu":
            return F.gelu(y[:, 0::2], approximate="tanh") * y[:, 1::2]
        return self.swiglu(y) if epilogue == "swiglu" else y.float() if epilogue == "logits" else y

    def swiglu(self, pairs: Tensor) -> Tensor:
        return F.silu(pairs[:, 0::2]) * pairs[:, 1::2]

    def add_product(self, x: Tensor, layer: Linear, into: Tensor) -> Tensor:
        return into.add_(self.product(x, layer))

    def add(self, x: Tensor, layer: Linear, into: Tensor, eps: float) -> Tensor | None:
        """Adds the product to `into`. It may return that sum normalised, if that came at no cost."""
        self.linear(x, layer, "add", into)
        return None

    def add_normalised(self, branch: Tensor, gain: Tensor, into: Tensor, eps: float) -> Tensor:
        """Adds the RMS norm of `branch` to `into`, and returns that sum normalised."""
        return self.normalise(into.addcmul_(self.normalise(branch, eps), gain), eps)

    def product(self, x: Tensor, layer: Linear) -> Tensor:
        """By the matrix library, and with no norm."""
        return F.linear(x, layer.weight if layer.quantised is None else dense(layer.quantised, x.dtype), layer.bias)

    def gelu_product(self, x: Tensor, layer: Linear, tanh: bool) -> Tensor:
        """`product`, and then GELU or its tanh form."""
        return F.gelu(self.product(x, layer), approximate="tanh" if tanh else "none")

    def attention(self, qkv: Tensor, heads: Heads, rope: Tensor, cache: Tensor, layout: Layout) -> Tensor:
        """Stores the step's keys and values in `cache` [slots, 2, kv heads, width], and attends to each history.

        `rope` is [tokens, 2, width]: the factors of a head, and of the head with its halves swapped.
        """
        qk, v = qkv.unflatten(1, (-1, heads.width)).split([heads.count + heads.kv_count, heads.kv_count], 1)
        qk = rotate_heads(qk, heads, rope)
        if (key := f"window {heads.window}") not in layout.memo:
            layout.memo[key] = _attention_groups(layout, heads.window), (layout.slots >= 0).nonzero()[:, 0]
        q = qk[:, : heads.count]
        groups, live = layout.memo[key]
        cache[layout.slots[live]] = torch.stack([qk[:, heads.count :], v], 1)[live]
        out = torch.zeros_like(q)
        for tokens, slots, visible in groups:
            keys, values = cache.index_select(0, slots.flatten()).unflatten(0, slots.shape).permute(2, 0, 3, 1, 4)
            mixed = F.scaled_dot_product_attention(q[tokens].transpose(1, 2), keys, values, visible, enable_gqa=True)
            out[tokens] = mixed.transpose(1, 2)
        return out.flatten(1)

    def short_attention(self, qkv: Tensor, heads: Heads, rope: Tensor) -> Tensor:
        """Attention with no mask or cache, within sequences that lie end to end. `rope` is one sequence's."""
        return self.masked_attention(qkv, heads, rope, None)

    def masked_attention(self, qkv: Tensor, heads: Heads, rope: Tensor, visible: Tensor | None) -> Tensor:
        """Likewise for sequences of any length, in which each query sees the keys that are `visible` to it."""
        length = len(rope)
        qk, v = qkv.unflatten(1, (-1, heads.width)).split([heads.count + heads.kv_count, heads.kv_count], 1)
        q, k = rotate_heads(qk, heads, rope.repeat(len(qkv) // length, 1, 1)).split([heads.count, heads.kv_count], 1)
        q, k, v = (each.unflatten(0, (-1, length)).transpose(1, 2) for each in (q, k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
        return mixed.transpose(1, 2).reshape(len(qkv), -1)

    def segment_rows(self, keys: int) -> int:
        """`Segments.tile_rows` for runs of about this many keys."""
        return 1 << 20

    def segment_attention(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
        """Attention with no causal mask. Each operand is [rows, heads, width]. Padding's results mean nothing."""
        out = q.new_zeros(q.shape)
        q, k, v = (each.transpose(0, 1)[None] for each in (q, k, v))
        for first, count, first_key, keys in segments.tiles.tolist():
            if count:
                own = slice(first, first + count)
                seen = slice(first_key, first_key + keys)
                mixed = F.scaled_dot_product_attention(q[:, :, own], k[:, :, seen], v[:, :, seen])
                out[own] = mixed[0].transpose(0, 1)
        return out.flatten(1)

    def rotate(self, heads: Tensor, rope: Tensor) -> None:
        """Turns [rows, heads, width] in place, by `rope` [rows, cos and sin, width / 2]. Pairs are half apart."""
        first, second = heads.float().chunk(2, -1)
        cos, sin = rope[:, :, None].unbind(1)
        heads.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))

    def route(self, x: Tensor, layer: Experts, routers: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights, [tokens, top_k + shared] each."""
        logits = self.linear(x, layer.router, "logits")
        routed = layer.routed
        if layer.grouped:
            weights, chosen = _route_by_groups(logits, layer.grouped, layer.top_k, routers)
        else:
            weights, chosen = logits[:, :routed].softmax(1).topk(layer.top_k)
        if layer.renormalise:
            weights = weights / weights.sum(1, keepdim=True)
        if layer.grouped:
            weights = weights * layer.grouped.scale
        shared = torch.arange(routed, routed + layer.shared, device=x.device).expand(len(x), -1)
        return torch.cat([chosen, shared], 1), torch.cat([weights, logits[:, -1:].sigmoid().expand_as(shared)], 1)

    def experts(self, x: Tensor, layer: Experts, slots: Tensor, into: Tensor, routers: Tensor | None = None) -> Tensor:
        """Adds the output of the experts that are here to `into`, which may be `x`."""
        assert layer.router.eps is not None
        chosen, weights = self.route(x, layer, routers)
        normed = self.normalise(x, layer.router.eps)
        total = torch.zeros_like(x, dtype=torch.float32)
        here = [*range(layer.first, layer.first + len(layer.up) - layer.shared)]
        used = set(chosen[slots >= 0].unique().tolist())
        for index, expert in enumerate([*here, *range(layer.routed, layer.routed + layer.shared)]):
            if expert in used:
                tokens, places = (chosen == expert).nonzero(as_tuple=True)
                inner = self.swiglu(F.linear(normed[tokens], dense(layer.up[index], x.dtype)))
                y = F.linear(inner, dense(layer.down[index], x.dtype))
                total.index_add_(0, tokens, y * weights[tokens, places, None])
        return into.add_(total)

    def sample(
        self,
        logits: Tensor,
        sampler_rows: Tensor,
        seen: Tensor,
        bans: Tensor | None,
        out: Tensor,
        group: int,
        nucleus_first: bool = False,
    ) -> None:
        """Samples `out` [rows] by `sampler_rows`, and marks each token in `seen`. `group` varies the noise.

        With `nucleus_first`, top-p comes before the temperature and top-k, and leaves out the token that passes it.
        """
        settings = sampler_rows.cpu().numpy()
        for row, (ints, floats) in enumerate(zip(settings.tolist(), settings.view(np.float32).tolist(), strict=True)):
            scores = logits[row]
            repeated = seen[ints[SamplerColumn.SLOT]]
            penalty = floats[SamplerColumn.PENALTY]
            if penalty != 1:
                scores = torch.where(
                    repeated.bool(), torch.where(scores > 0, scores / penalty, scores * penalty), scores
                )
            if bans is not None:
                scores = scores.masked_fill(bans >= ints[SamplerColumn.BAN], -torch.inf)
            if temperature := floats[SamplerColumn.TEMPERATURE]:
                top_p = floats[SamplerColumn.TOP_P]
                if nucleus_first:
                    scores = _within_nucleus(scores, top_p)
                scores, ids = _candidates(
                    scores / temperature, ints[SamplerColumn.TOP_K], 1 if nucleus_first else top_p
                )
                noise = _noise(ids, ints[SamplerColumn.SEED], ints[SamplerColumn.STEP] * 64 + group)
                token = int(ids[(scores + noise).argmax()])
            else:
                token = int(scores.argmax())
            out[row] = token
            repeated[token] = 1

    def normal_noise(self, sampler_rows: Tensor, count: int) -> Tensor:
        return normal_noise(sampler_rows, count)

    def mask_logits(self, logits: Tensor, masks: Tensor, mask_of: Tensor) -> None:
        """Rules out tokens by the clear bits of `masks` [count, int32 words]. A row with `mask_of` -1 has none."""
        for row, which in enumerate(mask_of.tolist()):
            if which >= 0:
                bits = masks[which, :, None] >> torch.arange(32, dtype=torch.int32, device=masks.device) & 1
                logits[row].masked_fill_(bits.flatten()[: logits.shape[1]] == 0, -torch.inf)

    def conv(
        self, x: Tensor, layer: Conv, frames: Tensor, residual: Tensor | None = None, raw: Tensor | None = None
    ) -> Tensor:
        """Convolves each chunk of `x` after its stream's state, adds `residual`, copies that to `raw`, and activates.

        A single output channel is audio, and stays in float32.
        """
        outputs = len(layer.weight)
        history = layer.state.shape[1]
        rate = len(x) // len(frames)
        y = x.new_zeros(len(x), outputs, dtype=torch.float32)
        for end, frame in enumerate(frames.tolist(), 1):
            if frame[Frame.LAST]:
                rows = slice((end - frame[Frame.OFFSET] - 1) * rate, end * rate)
                window = torch.cat([layer.state[frame[Frame.SLOT]], x[rows]])
                if history:  # a layer with no memory may as well compute the rows that are cut off
                    window[: max(0, layer.skip + history - (frame[Frame.POSITION] - frame[Frame.OFFSET]) * rate)] = 0
                layer.state[frame[Frame.SLOT]] = window[len(window) - history :]
                reach = window.unfold(0, history + 1, 1)[..., :: layer.dilation].mT
                y[rows] = F.linear(reach.reshape(len(reach), -1), layer.weight.flatten(1))
        y += layer.bias if residual is None else layer.bias + residual
        if raw is not None:
            raw.copy_(y)
        if layer.snake is not None:
            y += layer.snake[1] * (y * layer.snake[0]).sin().square()
        return y if outputs == 1 else y.to(x.dtype)

    def residual_unit(self, x: Tensor, wide: Conv, mix: Conv, frames: Tensor, residual: Tensor) -> Tensor:
        """Adds two convolutions of `x` to `residual`, and activates the sum. `mix` has one tap."""
        return self.conv(self.conv(x, wide, frames), mix, frames, residual, residual)


def rotate_heads(qk: Tensor, heads: Heads, rope: Tensor) -> Tensor:
    """Normalises and rotates [tokens, query and key heads, width]."""

    def normalised(x: Tensor) -> Tensor:
        if heads.gains is None:
            return x
        q, k = F.rms_norm(x, [heads.width], eps=heads.eps).split([heads.count, heads.kv_count], 1)
        return torch.cat([q * heads.gains[0], k * heads.gains[1]], 1)

    def rotated(x: Tensor) -> Tensor:
        return (x * rope[:, :1] + x.roll(heads.width // 2, -1) * rope[:, 1:]).to(x.dtype)

    return normalised(rotated(qk)) if heads.gains_last else rotated(normalised(qk))


class _Group(NamedTuple):
    tokens: Tensor  # [tiles, count]
    slots: Tensor  # [tiles, history]
    visible: Tensor  # [tiles, 1, count, history]


def _route_by_groups(
    logits: Tensor, grouped: GroupedRouting, top_k: int, routers: Tensor | None
) -> tuple[Tensor, Tensor]:
    tokens = torch.arange(len(logits), device=logits.device)
    own = torch.zeros_like(tokens) if routers is None else routers.long()
    scores = logits[:, : grouped.biases.numel()].unflatten(1, grouped.biases.shape)[tokens, own].sigmoid()
    biased = (scores + grouped.biases[own]).unflatten(1, (grouped.groups, -1))
    best = biased.topk(2).values.sum(2).topk(grouped.kept_groups).indices
    kept = torch.zeros_like(biased[..., 0], dtype=torch.bool).scatter_(1, best, True)
    chosen = biased.masked_fill(~kept[..., None], -torch.inf).flatten(1).topk(top_k).indices
    return scores.gather(1, chosen), chosen


def _attention_groups(layout: Layout, window: int | None) -> list[_Group]:
    """Tiles with the same number of tokens and histories of like length, so that each group is one padded batch."""
    alike = defaultdict(list)
    groups = []
    device = layout.slots.device
    ends = layout.tiles[:, 2] + layout.tiles[:, 1] if layout.lengths is None else layout.lengths
    for (first, count, index, table), high in zip(layout.tiles.tolist(), ends.tolist(), strict=True):
        low = max(0, index - window + 1) if window else 0
        if count:
            alike[count, max(high - low, 128).bit_length()].append((first, index, table, low, high))
    for (count, _), tiles in alike.items():
        firsts, indices, tables, lows, highs = torch.tensor(tiles, device=device).T[..., None]
        within = torch.arange(count, device=device)
        history = lows + torch.arange(int((highs - lows).max()), device=device)
        latest = indices + within if layout.lengths is None else highs - 1  # that each token sees
        age = latest[:, None, :, None] - history[:, None, None]
        written = torch.minimum(history, highs - 1)  # padding must not read a slot that may hold NaN
        slots = layout.pages[tables + written // PAGE] * PAGE + written % PAGE
        groups.append(_Group(firsts + within, slots, (age >= 0) & (age < (window or torch.inf))))
    return groups


def _within_nucleus(scores: Tensor, top_p: float) -> Tensor:
    ordered = scores.sort(descending=True).values
    kept = int((ordered.softmax(0).cumsum(0) < top_p).sum()) if top_p < 1 else len(scores)
    return scores.masked_fill(scores < ordered[max(kept, 1) - 1], -torch.inf)


def _candidates(scores: Tensor, top_k: int, top_p: float) -> tuple[Tensor, Tensor]:
    ids = torch.arange(len(scores), device=scores.device)
    if 0 < top_k < len(scores):
        ids = ids[scores >= scores.topk(top_k).values[-1]]
    if top_p < 1:
        ordered, order = scores[ids].sort(descending=True)
        ids = ids[order[: int((ordered.softmax(0).cumsum(0) < top_p).sum()) + 1]]
    return scores[ids], ids


def _mix(x: np.ndarray) -> np.ndarray:
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def _noise(ids: Tensor, seed: int, counter: int) -> Tensor:
    """Gumbel noise that depends on nothing but its arguments, so a seed's result is the same in any batch."""
    key = _mix(_mix(np.array([seed], np.uint32)) + np.uint32(counter))
    bits = _mix(_mix(ids.cpu().numpy().astype(np.uint32)) ^ key) >> 9
    uniform = (bits.astype(np.float32) + 0.5) / np.float32(2**23)
    return torch.from_numpy(-np.log(-np.log(uniform))).to(ids.device)
