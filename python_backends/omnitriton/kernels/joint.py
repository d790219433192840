"""The kernels of a joint-attention block, whose twins are in `ops/joint.py`.

No length is a compile-time constant, so a new size or prompt never waits for a compiler or a planner.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from omnitriton.kernels.launch import block
from omnitriton.kernels.packing import GATE, TILE, JointHeads, Packing

KEYS = 64  # in one step of the attention kernel


@triton.jit
def _modulate(
    x, y, summed, normed, mods, groups, eps,
    GATE: tl.constexpr, SHIFT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Adds `y` unless GATE is negative, and normalises unless SHIFT is."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = row * WIDTH + columns
    mods += tl.load(groups + row) * (6 * WIDTH) + columns
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    if GATE >= 0:
        gate = tl.load(mods + GATE * WIDTH, inside, 0.0).to(tl.float32)
        values += gate * tl.load(y + at, inside, 0.0).to(tl.float32)
        tl.store(summed + at, values, inside)
    if SHIFT >= 0:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
        values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
        scale = tl.load(mods + (SHIFT + 1) * WIDTH, inside).to(tl.float32)
        tl.store(normed + at, values * (1 + scale) + tl.load(mods + SHIFT * WIDTH, inside).to(tl.float32), inside)


def modulate(x: Tensor, y: Tensor | None, mods: Tensor, half: int, groups: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    summed = x if y is None else torch.empty_like(x)
    normed = torch.empty_like(x) if half < 2 else summed
    gate = -1 if y is None else 3 * (half - 1) + GATE
    shift = 3 * half if half < 2 else -1
    width = x.shape[1]
    _modulate[(len(x),)](
        x, x if y is None else y, summed, normed, mods, groups, eps, gate, shift, width, block(width), num_warps=4
    )
    return summed, normed


@triton.jit(do_not_specialize=["text_rows"])
def _turn(
    qkv, gains, rope, text_rows, eps,
    COUNT: tl.constexpr, KV: tl.constexpr, WIDTH: tl.constexpr, HEADS: tl.constexpr, CENTRED: tl.constexpr,
    HALVES: tl.constexpr,
):  # fmt: skip
    """A program has one row's queries, or its keys."""
    row = tl.program_id(0).to(tl.int64)
    kind = tl.program_id(1)
    heads = tl.arange(0, HEADS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    pairs = tl.arange(0, WIDTH // 2)
    place = qkv + (row * (COUNT + 2 * KV) + kind * COUNT + heads) * WIDTH + columns
    real = heads < tl.where(kind == 0, COUNT, KV)
    values = tl.load(place, real, 0.0).to(tl.float32)
    if CENTRED:
        values -= tl.sum(values, 1)[:, None] / WIDTH
    values *= tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
    values *= tl.load(gains + (tl.where(row < text_rows, 0, 2) + kind) * WIDTH + columns).to(tl.float32)
    cos = tl.load(rope + row * WIDTH + pairs)[None, :]
    sin = tl.load(rope + row * WIDTH + WIDTH // 2 + pairs)[None, :]
    if HALVES:
        a, b = tl.split(tl.permute(tl.reshape(values, (HEADS, 2, WIDTH // 2)), (0, 2, 1)))
        turned = tl.permute(tl.join(a * cos - b * sin, a * sin + b * cos), (0, 2, 1))
    else:
        a, b = tl.split(tl.reshape(values, (HEADS, WIDTH // 2, 2)))
        turned = tl.join(a * cos - b * sin, a * sin + b * cos)
    tl.store(place, tl.reshape(turned, (HEADS, WIDTH)), real)


def qk_norm_rope(qkv: Tensor, gains: Tensor, heads: JointHeads, packing: Packing) -> None:
    shape = heads.count, heads.kv_count, heads.width, triton.next_power_of_2(heads.count), heads.centred, heads.halves
    _turn[(len(packing.rope), 2)](qkv, gains, packing.rope, packing.text_rows, heads.eps, *shape, num_warps=4)


@triton.jit(do_not_specialize=["tokens"])
def _row_norm_rope(x, gain, cosines, sines, tokens, eps, WIDTH: tl.constexpr, HEAD: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    values = tl.load(x + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * tl.load(gain + columns, inside, 0.0).to(tl.float32)
    if cosines is not None:
        at = row % tokens * HEAD + columns % HEAD
        a, b = tl.split(tl.reshape(values, (BLOCK // 2, 2)))
        quarter_turn = tl.reshape(tl.join(-b, a), (BLOCK,))
        values = values * tl.load(cosines + at).to(tl.float32) + quarter_turn * tl.load(sines + at).to(tl.float32)
    tl.store(x + row * WIDTH + columns, values, inside)


def row_norm_rope(x: Tensor, gain: Tensor, eps: float, rotation: tuple[Tensor, Tensor] | None) -> None:
    cosines, sines = rotation or (None, None)
    _, tokens, _, head = rotation[0].shape if rotation else (1, 1, 1, 1)
    _row_norm_rope[(len(x),)](x, gain, cosines, sines, tokens, eps, len(gain), head, block(len(gain)), num_warps=8)


@triton.jit
def _absorb(scores, values, scale, top, total, mixed):
    """One step of the running softmax, in base 2."""
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_top[:, None])
    fade = tl.exp2(top - new_top)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee")
    return new_top, total * fade + tl.sum(weights, 1), mixed


@triton.jit
def _attend(
    qkv, blocks, out, tiles, scale,
    ALL: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Whole blocks of a picture's keys, and of its memory's, come through the copy engine. The others are masked."""
    ROW: tl.constexpr = ALL + 2 * (ALL // GROUP)
    tiles += tl.program_id(0) * 8
    key = ALL + tl.program_id(1) // GROUP * WIDTH
    value = key + ALL // GROUP
    queries = tl.load(tiles) + tl.arange(0, TILE)[:, None]
    within = tl.arange(0, WIDTH)[None, :]
    columns = tl.program_id(1) * WIDTH + within
    wanted = queries < tl.load(tiles + 1)
    q = tl.load(qkv + queries.to(tl.int64) * ROW + columns, wanted, 0.0)
    top = tl.full((TILE,), -float("inf"), tl.float32)
    total = tl.zeros((TILE,), tl.float32)
    mixed = tl.zeros((TILE, WIDTH), tl.float32)
    first = tl.load(tiles + 2)
    in_picture = (tl.load(tiles + 3) - first) // KEYS * KEYS
    memory = tl.load(tiles + 6)
    in_memory = (tl.load(tiles + 7) - memory) // KEYS * KEYS
    for done in range(0, in_picture + in_memory, KEYS):
        row = tl.where(done < in_picture, first + done, memory + done - in_picture)
        scores = tl.dot(q, blocks.load([row, key]).T, input_precision="ieee")
        top, total, mixed = _absorb(scores, blocks.load([row, value]), scale, top, total, mixed)
    for part in range(3):
        start = tl.load(tiles + 2 + 2 * part) + tl.where(part == 0, in_picture, tl.where(part == 2, in_memory, 0))
        stop = tl.load(tiles + 3 + 2 * part)
        for at in tl.range(start, stop, KEYS, num_stages=1):
            keys = at + tl.arange(0, KEYS)
            place = qkv + keys.to(tl.int64)[:, None] * ROW + within
            real = keys < stop
            scores = tl.dot(q, tl.load(place + key, real[:, None], 0.0).T, input_precision="ieee")
            scores = tl.where(real[None, :], scores, -float("inf"))
            top, total, mixed = _absorb(scores, tl.load(place + value, real[:, None], 0.0), scale, top, total, mixed)
    tl.store(out + queries.to(tl.int64) * ALL + columns, mixed / total[:, None], wanted)


def joint_attention(qkv: Tensor, heads: JointHeads, packing: Packing) -> Tensor:
    out = qkv.new_empty(len(packing.rope), heads.count * heads.width)
    blocks = TensorDescriptor.from_tensor(qkv, [KEYS, heads.width])
    scale = heads.width**-0.5 * 1.4426950408889634
    # Two programs this small fit a multiprocessor, where one's softmax overlaps the other's products.
    _attend[(len(packing.tiles), heads.count)](
        qkv, blocks, out, packing.tiles, scale, out.shape[1], heads.group, heads.width, TILE, KEYS,
        num_warps=8, num_stages=2, maxnreg=128,
    )  # fmt: skip
    return out


@triton.jit
def _quantise(x, out, scales, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    values = tl.load(x + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    if GELU:  # the tanh form, as a sigmoid
        values *= tl.sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-8) / 448
    tl.store(out + row * WIDTH + columns, values * (1 / scale), columns < WIDTH)
    tl.store(scales + row, scale)


def quantise(x: Tensor, gelu: bool = False) -> tuple[Tensor, Tensor]:
    out = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x), 1, dtype=torch.float32)
    width = x.shape[1]
    _quantise[(len(x),)](x, out, scales, width, block(width), gelu, num_warps=4 if width <= 4096 else 8)
    return out, scales
