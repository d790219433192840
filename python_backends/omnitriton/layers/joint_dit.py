"""The blocks of a DiT in which text and picture attend to each other, over any mix of sizes and prompts at once."""

from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from omnitriton.kernels.packing import JointHeads, Packing, Rows, tile_table
from omnitriton.layers.projection import Projection, ProjectionContext
from omnitriton.layers.ulysses import Slice


class Stream(nn.Module):
    """The weights that one kind of row passes through. `mlp` is diffusers' FeedForward."""

    def __init__(self, projections: ProjectionContext, qkv: list[Any], out: Any, mlp: Any, large: bool) -> None:
        super().__init__()
        self.qkv = Projection(projections, *qkv, large=large)
        self.out = Projection(projections, out, large=large)
        self.up = Projection(projections, mlp.net[0].proj, large=large)
        self.down = Projection(projections, mlp.net[2], large=large)

    def mlp(self, x: Tensor, out: Tensor) -> None:
        if self.down.quantised:  # the GELU joins whichever pass over memory there is anyway
            self.down(self.up(x), out, gelu="before")
        else:
            self.down(self.up(x, gelu="after"), out)


class JointBlock(nn.Module):
    """Owns one block's weights. The dit stage's engine thread runs it, or another rank's main thread."""

    def __init__(
        self, projections: ProjectionContext, index: int, heads: JointHeads, streams: list[Stream], gains: Tensor
    ) -> None:
        """`streams` are the text's and the picture's, or one for both. `gains` are as `qk_norm_rope` takes them."""
        super().__init__()
        self.streams = nn.ModuleList(streams)
        self._ops = projections.ops
        self._index = index
        self._heads = heads
        self._gains = gains.detach().to(projections.place)

    def forward(self, x: Tensor, mods: Tensor, packing: Packing, keep: list[Tensor] | None = None) -> Tensor:
        """`mods` is [blocks, groups, 6, width]. The block's keys and values are added to `keep`."""
        ops = self._ops
        heads = self._heads
        mods = mods[self._index]
        count, width = x.shape
        split = packing.text_rows if len(self.streams) == 2 else count
        spans = zip(self.streams, (slice(0, split), slice(split, count)), strict=False)
        parts: list[tuple[Any, slice]] = [(stream, rows) for stream, rows in spans if rows.start < rows.stop]
        qkv = x.new_empty(count, 3 * width)
        y = torch.empty_like(x)
        _, normed = ops.modulate(x, None, mods, 0, packing.groups, heads.eps)
        for stream, rows in parts:
            stream.qkv(normed[rows], qkv[rows])
        ops.qk_norm_rope(qkv, self._gains, heads, packing)
        if keep is not None:
            keep.append(qkv[:, width:].clone())
        mixed = packing.across(self._attend, qkv, heads) if isinstance(packing, Slice) else self._attend(qkv, packing)
        for stream, rows in parts:
            stream.out(mixed[rows], y[rows])
        x, normed = ops.modulate(x, y, mods, 1, packing.groups, heads.eps)
        for stream, rows in parts:
            stream.mlp(normed[rows], y[rows])
        return ops.modulate(x, y, mods, 2, packing.groups, heads.eps)[0]

    def _attend(self, qkv: Tensor, packing: Packing) -> Tensor:
        """`qkv` has every row, and may have only some of the heads."""
        width = qkv.shape[1] // 3
        if packing.memories:
            qkv = torch.cat([qkv, *(F.pad(memory[self._index], (width, 0)) for memory in packing.memories)])
        return self._ops.joint_attention(qkv, replace(self._heads, count=width // self._heads.width), packing)


class JointBlocks(nn.Module):
    def __init__(self, blocks: list[JointBlock]) -> None:
        super().__init__()
        self.transformer_blocks = nn.ModuleList(blocks)

    def forward(self, x: Tensor, mods: Tensor, packing: Packing) -> Tensor:
        for block in self.transformer_blocks:
            x = block(x, mods, packing)
        return x


class Member(NamedTuple):
    """One sequence of a step."""

    text_rope: Tensor  # [rows, 2, head width / 2]
    picture_rope: Tensor
    groups: Tensor  # [text and picture rows] int32
    memory: list[Tensor] | None = None


def lay_out(members: list[Member]) -> list[Rows]:
    texts = [len(each.text_rope) for each in members]
    pictures = [len(each.picture_rope) for each in members]
    memories = [len(each.memory[0]) if each.memory else 0 for each in members]
    ends = [0, *accumulate(texts + pictures + memories)]
    count = len(members)
    spans = [range(start, stop) for start, stop in pairwise(ends)]
    return [Rows(spans[count + at], spans[at], spans[2 * count + at]) for at in range(count)]


def pack(members: list[Member]) -> Packing:
    sequences = lay_out(members)
    groups = [each.groups.tensor_split([len(each.text_rope)]) for each in members]
    rope = torch.cat([each.text_rope for each in members] + [each.picture_rope for each in members])
    return Packing(
        sequences,
        sequences[-1].text.stop,
        torch.cat([split[kind] for kind in (0, 1) for split in groups]).to(rope.device),
        rope.contiguous(),
        torch.tensor(tile_table(sequences), dtype=torch.int32, device=rope.device),
        [each.memory for each in members if each.memory],
    )
