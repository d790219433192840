"""What a joint-attention block does between its matrix products, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.kernels.packing import GATE, SCALE, SHIFT, JointHeads, Packing

FP8_LARGEST = 448


class JointOps:
    """Part of `PlainOps`. It has no state, so any thread may use it."""

    def modulate(
        self, x: Tensor, y: Tensor | None, mods: Tensor, half: int, groups: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Adds the gated output `y` of the block's last half, and gives the sum and this half's input.

        `mods` is [groups, 6, width]. Half 0 is attention, 1 is the MLP, and 2 is the end, which has no input.
        """
        if y is not None:
            x = (x + mods[groups, 3 * (half - 1) + GATE] * y).to(x.dtype)
        if half == 2:
            return x, x
        scale = mods[groups, 3 * half + SCALE]
        shift = mods[groups, 3 * half + SHIFT]
        return x, (F.layer_norm(x, x.shape[1:], eps=eps) * (1 + scale) + shift).to(x.dtype)

    def qk_norm_rope(self, qkv: Tensor, gains: Tensor, heads: JointHeads, packing: Packing) -> None:
        """Normalises and rotates queries and keys in place. `gains` is [text or picture, query or key, width]."""
        cos, sin = packing.rope[:, :, None].unbind(1)
        for kind, place in enumerate(_split_heads(qkv[: len(packing.rope)], heads)[:2]):
            x = (F.layer_norm if heads.centred else F.rms_norm)(place.float(), [heads.width], eps=heads.eps)
            x[: packing.text_rows] *= gains[0, kind]
            x[packing.text_rows :] *= gains[1, kind]
            a, b = x.chunk(2, -1) if heads.halves else (x[..., 0::2], x[..., 1::2])
            place.copy_(torch.stack([a * cos - b * sin, a * sin + b * cos], -2 if heads.halves else -1).flatten(-2))

    def row_norm_rope(self, x: Tensor, gain: Tensor, eps: float, rotation: tuple[Tensor, Tensor] | None) -> None:
        """Normalises each row over all its heads, and rotates neighbours, in place.

        `rotation` is cosines and sines [1, tokens, 1, head width], each twice. The rows are sequences of those tokens.
        """
        normed = F.rms_norm(x.float(), gain.shape, gain.float(), eps)
        if rotation:
            cos, sin = (each[..., ::2] for each in rotation)
            a, b = normed.view(-1, cos.shape[1], x.shape[1] // cos.shape[3] // 2, cos.shape[3], 2).unbind(-1)
            normed = torch.stack([a * cos - b * sin, a * sin + b * cos], -1)
        x.copy_(normed.view_as(x))

    def joint_attention(self, qkv: Tensor, heads: JointHeads, packing: Packing) -> Tensor:
        out = qkv.new_empty(len(packing.rope), heads.count * heads.width)
        for rows in packing.sequences:
            own = torch.cat([qkv[part.start : part.stop] for part in rows])
            q, k, v = (each.transpose(0, 1)[None] for each in _split_heads(own, heads))
            queries = [*rows.picture, *rows.text]
            mixed = F.scaled_dot_product_attention(q[:, :, : len(queries)], k, v, enable_gqa=heads.group > 1)
            out[queries] = mixed[0].transpose(0, 1).flatten(1)
        return out

    def quantise(self, x: Tensor, gelu: bool = False) -> tuple[Tensor, Tensor]:
        """Each row, or its GELU, as FP8 and a scale [rows, 1]."""
        x = F.gelu(x.float(), approximate="tanh") if gelu else x.float()
        scales = x.abs().amax(1, keepdim=True).clamp(min=1e-8) / FP8_LARGEST
        return (x / scales).to(torch.float8_e4m3fn), scales


def _split_heads(qkv: Tensor, heads: JointHeads) -> tuple[Tensor, ...]:
    """Views of the queries, the keys and the values: [rows, heads, width]."""
    return qkv.unflatten(1, (-1, heads.width)).split([heads.count, heads.kv_count, heads.kv_count], 1)
