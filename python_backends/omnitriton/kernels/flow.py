"""Kernels for flow-matching voices' DiTs. ops/flow.py defines what each computes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnitriton.kernels.launch import begin, block, launch, wait


@triton.jit
def _modulate(
    X, BRANCH, GATE, SCALE, SHIFT, Y, N: tl.constexpr, EPS: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr
):
    begin(PDL)
    n = tl.arange(0, BN)
    at = tl.program_id(0) * N + n
    live = n < N
    wait(PDL)
    x = tl.load(X + at, live, 0.0)
    if BRANCH is not None:
        x += tl.load(BRANCH + at, live, 0.0).to(tl.float32) * tl.load(GATE + n, live, 0.0)
    centred = tl.where(live, x - tl.sum(x) / N, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / N + EPS)
    tl.store(Y + at, normed * tl.load(SCALE + n, live, 0.0) + tl.load(SHIFT + n, live, 0.0), live)
    if BRANCH is not None:
        tl.store(X + at, x, live)


@triton.jit(do_not_specialize=["count"])
def _rotate(
    QKV, ROTATION, BLOCKS, count, COLUMNS: tl.constexpr, SIZE: tl.constexpr, ROW: tl.constexpr, D: tl.constexpr,
    BD: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One frame's first query and first key, which lie side by side and have D pairs together."""
    begin(PDL)
    frame = tl.program_id(0)
    pair = tl.arange(0, BD)
    at = QKV + frame * ROW + 2 * pair
    live = pair < D
    position = tl.load(BLOCKS + frame // SIZE % count * COLUMNS) * SIZE + frame % SIZE
    cos = tl.load(ROTATION + position * D + pair % (D // 2))
    sin = tl.load(ROTATION + position * D + D // 2 + pair % (D // 2))
    wait(PDL)
    real = tl.load(at, live).to(tl.float32)
    imaginary = tl.load(at + 1, live).to(tl.float32)
    tl.debug_barrier()  # several threads may hold one pair
    tl.store(at, real * cos - imaginary * sin, live)
    tl.store(at + 1, imaginary * cos + real * sin, live)


@triton.jit
def _take_block(q, peak, total, acc, keys, frames, D: tl.constexpr):
    """One step of the running softmax. `keys` point to each frame's key, which its value follows."""
    visible = tl.arange(0, q.shape[0]) < frames
    d = tl.arange(0, q.shape[1])[None, :]
    live = visible[:, None] & (d < D)
    k = tl.load(keys + d, live, 0.0)
    values = tl.load(keys + D + d, live, 0.0)
    scores = tl.where(visible[None, :], tl.dot(q, tl.trans(k), input_precision="ieee") * D**-0.5, -float("inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp(scores - higher[:, None])
    decay = tl.exp(peak - higher)
    acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], input_precision="ieee")
    return higher, total * decay + tl.sum(weights, 1), acc


@triton.jit(do_not_specialize=["count", "back", "ahead"])
def _attend(
    QKV, BLOCKS, CACHE, OUT, count, back, ahead, COLUMNS: tl.constexpr, SIZE: tl.constexpr, H: tl.constexpr,
    D: tl.constexpr, BD: tl.constexpr, BT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One head of one block, guided or free."""
    begin(PDL)
    at = tl.program_id(0)
    head = tl.program_id(1)
    t = tl.arange(0, BT)[:, None]
    d = tl.arange(0, BD)[None, :]
    mine = (t < SIZE) & (d < D)
    row = BLOCKS + at % count * COLUMNS  # its columns are `operands.Block`
    index = tl.load(row)
    cached = tl.load(row + 1)
    length = tl.load(row + 2)
    low = tl.maximum(index - back, 0)
    own = QKV + ((at * SIZE + t) * H + head) * (3 * D)
    wait(PDL)
    q = tl.load(own + d, mine, 0.0)
    peak = tl.full((BT,), -1e30, tl.float32)
    total = tl.zeros((BT,), tl.float32)
    acc = tl.zeros((BT, BD), tl.float32)
    if CACHE is not None:
        PAGE: tl.constexpr = 4 * SIZE * H * D
        in_page = CACHE + ((at // count * SIZE + t) * H + head) * (2 * D)
        keep = tl.load(row + 4)
        if keep > 0:
            for part in tl.static_range(2):
                tl.store(in_page + keep * PAGE + part * D + d, tl.load(own + (1 + part) * D + d, mine), mine)
        for seen in range(low, cached):
            peak, total, acc = _take_block(q, peak, total, acc, in_page + tl.load(row + 6 + seen) * PAGE, SIZE, D)
    for seen in range(tl.maximum(low, cached), tl.minimum(index + ahead + 1, tl.cdiv(length, SIZE))):
        keys = own + D + (seen - index) * (3 * SIZE * H * D)
        peak, total, acc = _take_block(q, peak, total, acc, keys, tl.minimum(length - seen * SIZE, SIZE), D)
    tl.store(OUT + ((at * SIZE + t) * H + head) * D + d, acc / tl.maximum(total, 1e-30)[:, None], mine)


@triton.jit
def _mix_grouped(
    X, W, BIAS, Y, SIZE: tl.constexpr, N: tl.constexpr, G: tl.constexpr, TAPS: tl.constexpr, BG: tl.constexpr,
    BT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One group of G channels, for one block."""
    begin(PDL)
    rows = tl.arange(0, BT)[:, None]
    first = tl.program_id(1) * G
    g = tl.arange(0, BG)
    live = (rows < SIZE) & (g[None, :] < G)
    xs = X + (tl.program_id(0) * (SIZE + TAPS - 1) + rows) * N + first + g[None, :]
    ws = W + (first + tl.minimum(g, G - 1))[:, None] * (TAPS * G) + g[None, :]
    acc = tl.zeros((BT, BG), tl.float32)
    wait(PDL)
    for tap in range(TAPS):
        x = tl.load(xs + tap * N, live, 0.0)
        acc = tl.dot(x, tl.trans(tl.load(ws + tap * G, g[None, :] < G, 0.0)), acc, input_precision="ieee")
    acc += tl.load(BIAS + first + g, g < G, 0.0)[None, :]
    grown = tl.exp(tl.minimum(acc, 20.0))
    mish = acc * (1 - 2 / (grown * (grown + 2) + 2))
    tl.store(Y + (tl.program_id(0) * SIZE + rows) * N + first + g[None, :], mish, live)


def adaptive_norm(
    x: Tensor, branch: Tensor | None, gate: Tensor | None, scale: Tensor, shift: Tensor, eps: float, dtype: torch.dtype
) -> Tensor:
    y = torch.empty_like(x, dtype=dtype)
    width = x.shape[-1]
    launch(_modulate, (x.numel() // width,), x, branch, gate, scale, shift, y, width, eps, block(width))
    return y


def block_attention(
    qkv: Tensor, rotation: Tensor, blocks: Tensor, cache: Tensor | None, back: int, ahead: int
) -> Tensor:
    halves, size, heads, _, head = qkv.shape
    out = qkv.new_empty(halves, size, heads * head)
    reach = min(back, len(rotation)), min(ahead, len(rotation))
    count, columns = blocks.shape
    frame = columns, size, 3 * heads * head, head, block(head)
    launch(_rotate, (halves * size,), qkv, rotation, blocks, count, *frame, warps=1)
    shape = columns, size, heads, head, block(head), block(size)
    options = {"warps": 4, "stages": 3} if size > 32 else {"warps": 2, "stages": 1}
    launch(_attend, (halves, heads), qkv, blocks, cache, out, count, *reach, *shape, **options)
    return out


def mix_grouped(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    (width, taps, group) = weight.shape
    size = x.shape[1] - taps + 1
    y = x.new_empty(len(x), size, width)
    shape = size, width, group, taps, block(group), block(size)
    launch(_mix_grouped, (len(x), width // group), x, weight, bias, y, *shape, stages=3)
    return y
