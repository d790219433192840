"""Lumina 2's transformer, over any mix of sizes at once. Each branch's output is normalised before it is added."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.families.mammoth.config import PATCH, Config, Dit
from omnitriton.kernels.operands import Linear
from omnitriton.kernels.packing import JointHeads, Packing
from omnitriton.layers.blocks import Block, linear
from omnitriton.layers.joint_dit import Member, pack
from omnitriton.layers.timesteps import time_embedder
from omnitriton.layers.weights import Weights

HEAD_EPS = 1e-5
FINAL_EPS = 1e-6
ROPE_THETA = 10_000


class _Block(NamedTuple):
    qkv: Linear
    head_gains: Tensor
    out: Linear
    up: Linear
    down: Linear
    gains: Tensor  # [4, width], of the norms before and after attention, and before and after the MLP
    modulation: Block | None


class Rows(NamedTuple):
    """One sequence's."""

    x: Tensor
    rope: Tensor


class Transformer:
    """Owns the DiT's weights, and no request's state.

    Its heads are padded with zeros to a power of two, which is what the kernels take.
    """

    def __init__(self, weights: Weights, config: Config) -> None:
        shape = config.gen_dit_config
        own = weights / "gen_transformer"
        width = shape.hidden_size
        head = width // shape.num_attention_heads
        padded = 1 << (head - 1).bit_length()
        group = shape.num_attention_heads // shape.num_kv_heads
        channels = shape.in_channels * PATCH**2
        self._shape = shape
        self._device = weights.device
        self._ops = weights.device.ops.for_joint_attention(weights.device.dtype, padded)
        self._heads = JointHeads(shape.num_attention_heads, padded, HEAD_EPS * head / padded, False, False, group)

        def blocks(name: str, count: int, modulated: bool = True) -> list[_Block]:
            return [_block(own / name / at, shape, padded, modulated) for at in range(count)]

        self._context_refiner = blocks("context_refiner", shape.num_refiner_layers, modulated=False)
        self._noise_refiner = blocks("noise_refiner", shape.num_refiner_layers)
        self._layers = blocks("layers", shape.num_layers)
        times = (own / "time_caption_embed.timestep_embedder").spelt({"mlp.0": "linear_1", "mlp.2": "linear_2"})
        self._embed_time = time_embedder(times, shape.time_width, F.silu)
        self._embed = linear(own / "x_embedder", channels, width)
        self._final_scale = linear(own / "norm_out.linear_1", shape.time_width, width)
        self._head = linear(own / "norm_out.linear_2", width, channels)

    def context(self, condition: Tensor) -> Rows:
        """It is the same in every step."""
        rope = self._rope(torch.arange(len(condition))[:, None].expand(-1, 3))
        [refined] = self._run(self._context_refiner, [[Rows(condition, rope)]], None)
        return Rows(refined, rope)

    def picture_rope(self, context: Rows, rows: int, columns: int) -> Tensor:
        """A picture's first position is the one after its context."""
        return self._rope(
            torch.cartesian_prod(torch.tensor([len(context.x)]), torch.arange(rows), torch.arange(columns))
        )

    def velocities(
        self, pictures: list[Tensor], times: list[float], branches: list[list[tuple[Rows, Tensor]]]
    ) -> list[Tensor]:
        """For each picture, float32 [branches, tokens, channels]. A branch is a context and a `picture_rope`."""
        device = self._device
        time = F.silu(self._embed_time(torch.tensor(times, device=device.place) * self._shape.timestep_scale))
        # The rows of a picture alone all have one first position, so it makes no difference whose they take.
        alone = [[Rows(self._embed(x.to(device.dtype)), own[0][1])] for x, own in zip(pictures, branches, strict=True)]
        refined = self._run(self._noise_refiner, alone, time)
        joint = [
            [Rows(torch.cat([x, context.x]), torch.cat([rope, context.rope])) for context, rope in own]
            for x, own in zip(refined, branches, strict=True)
        ]
        outputs = self._run(self._layers, joint, time)
        flows = []
        for x, own, output, scale in zip(pictures, joint, outputs, 1 + self._final_scale(time), strict=True):
            hidden = torch.stack([rows[: len(x)] for rows in output.split([len(each.x) for each in own])])
            flows.append(self._head(F.layer_norm(hidden, scale.shape, scale, eps=FINAL_EPS)).float())
        return flows

    def _run(self, blocks: list[_Block], groups: list[list[Rows]], time: Tensor | None) -> Sequence[Tensor]:
        """Each group's sequences have one row of `time`, and come back end to end."""
        ops = self._ops
        eps = self._shape.norm_eps
        x = torch.cat([rows.x for group in groups for rows in group])
        parts = x.split([sum(len(rows.x) for rows in group) for group in groups])
        counts = [*map(len, parts)]
        packing = _packing([rows.rope for group in groups for rows in group])
        normed = [ops.normalise(part, eps) for part in parts]
        scaled = torch.empty_like(x)
        for block in blocks:
            factors = self._factors(block, time)
            for half in range(2):
                for rows, scale, into in zip(normed, factors[:, 2 * half], scaled.split(counts), strict=True):
                    torch.mul(rows, scale, out=into)
                branch = self._mlp(block, scaled) if half else self._attend(block, scaled, packing)
                gated = zip(branch.split(counts), factors[:, 2 * half + 1], parts, strict=True)
                normed = [ops.add_normalised(rows, gate, part, eps) for rows, gate, part in gated]
        return parts

    def _factors(self, block: _Block, time: Tensor | None) -> Tensor:
        """Its gains at each time: [times, 4, width]."""
        if time is None or block.modulation is None:
            return block.gains[None]
        factors = block.modulation(time).unflatten(1, (4, -1))
        factors[:, 0::2] += 1
        factors[:, 1::2].tanh_()
        return factors.mul_(block.gains)

    def _attend(self, block: _Block, x: Tensor, packing: Packing) -> Tensor:
        ops = self._ops
        qkv = ops.product(x, block.qkv)
        ops.qk_norm_rope(qkv, block.head_gains, self._heads, packing)
        return ops.product(ops.joint_attention(qkv, self._heads, packing), block.out)

    def _mlp(self, block: _Block, x: Tensor) -> Tensor:
        return self._ops.product(self._ops.swiglu(self._ops.product(x, block.up)), block.down)

    def _rope(self, positions: Tensor) -> Tensor:
        rates = [ROPE_THETA ** -(torch.arange(0, size, 2).double() / size) for size in self._shape.axes_dim_rope]
        angles = torch.cat([positions[:, axis, None] * own for axis, own in enumerate(rates)], 1)
        angles = F.pad(angles, (0, self._heads.width // 2 - angles.shape[1])).to(self._device.place)
        return torch.stack([angles.cos(), angles.sin()], 1).float()


def _packing(ropes: list[Tensor]) -> Packing:
    """Every row has the same weights, so all count as a picture's."""
    return pack([Member(rope[:0], rope, torch.zeros(len(rope), dtype=torch.int32)) for rope in ropes])


def _block(weights: Weights, shape: Dit, padded: int, modulated: bool) -> _Block:
    width = shape.hidden_size
    inner = shape.inner_width
    head = width // shape.num_attention_heads
    attention = weights / "attn"

    def widened(matrix: Tensor) -> Tensor:
        """With zeros after each head's rows."""
        return F.pad(matrix.unflatten(0, (-1, head)), (0, 0, 0, padded - head)).flatten(0, 1)

    counts = {"q": shape.num_attention_heads, "k": shape.num_kv_heads, "v": shape.num_kv_heads}
    qkv = torch.cat([attention.take(f"to_{name}.weight", count * head, width) for name, count in counts.items()])
    # The zeros make a head's norm smaller, and so its normalised values larger. Attention's divisor undoes that once.
    q_gain, k_gain = (F.pad(attention.take(f"norm_{name}.weight", head).float(), (0, padded - head)) for name in "qk")
    head_gains = torch.stack([q_gain, k_gain * math.sqrt(head / padded)])
    gate_and_up = [weights.take(f"feed_forward.linear_{at}.weight", inner, width) for at in (1, 3)]
    norms = "norm1.norm" if modulated else "norm1", "norm2", "ffn_norm1", "ffn_norm2"
    return _Block(
        weights.linear(widened(qkv)),
        head_gains.repeat(2, 1, 1),
        weights.linear(widened(attention.take("to_out.0.weight", width, width).T).T),
        weights.linear(torch.stack(gate_and_up, 1).flatten(0, 1)),
        weights.linear(weights.take("feed_forward.linear_2.weight", width, inner)),
        torch.stack([weights.take(f"{name}.weight", width) for name in norms]),
        linear(weights / "norm1.linear", shape.time_width, 4 * width) if modulated else None,
    )
