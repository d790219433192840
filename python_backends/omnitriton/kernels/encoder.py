"""Kernels for encoders of sound and pictures, whose inputs of any lengths lie end to end."""

import triton
import triton.language as tl
from torch import Tensor

from omnitriton.kernels.launch import AFTER_WAIT, begin, block, launch, load_columns, wait
from omnitriton.kernels.operands import Segments


@triton.jit(do_not_specialize_on_alignment=["TILES"])
def _attend(
    Q, K, V, TILES, OUT, Q_ROW: tl.constexpr, K_ROW: tl.constexpr, K_HEAD: tl.constexpr, H: tl.constexpr,
    D: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One tile and one head. A block is a power of two, so a head of 72 or 80 is held as a MAIN and a TAIL.

    Rows past the end repeat the last, so that every length runs the same code: with a masked last block of its own and
    a TAIL, Triton 3.6's kernel faulted on an H100.
    """
    begin(PDL)
    SCALE: tl.constexpr = D**-0.5 * 1.4426950408889634  # for powers of two
    tile = TILES + tl.program_id(0) * 4
    head = tl.program_id(1)
    wait(PDL)
    count = tl.load(tile + 1)
    if count > 0:
        lanes = tl.arange(0, BM)[:, None]
        d = tl.arange(0, MAIN)[None, :]
        keys = tl.load(tile + 3)
        rows = (tl.load(tile) + tl.minimum(lanes, count - 1)).to(tl.int64)
        first_key = tl.load(tile + 2).to(tl.int64) * K_ROW + head.to(tl.int64) * K_HEAD
        q = load_columns(Q + rows * Q_ROW + head * D + d, d, D, MAIN <= D)
        acc = tl.zeros((BM, MAIN), tl.float32)
        if TAIL > 0:
            e = MAIN + tl.arange(0, TAIL)[None, :]
            q_tail = load_columns(Q + rows * Q_ROW + head * D + e, e, D, MAIN + TAIL == D)
            acc_tail = tl.zeros((BM, TAIL), tl.float32)
        peak = tl.full((BM,), -1e30, tl.float32)
        total = tl.zeros((BM,), tl.float32)
        for start in range(0, keys, BN):
            t = start + tl.arange(0, BN)
            at = tl.minimum(t, keys - 1)[:, None] * K_ROW
            k = load_columns(K + first_key + (at + d), d, D, MAIN <= D)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if TAIL > 0:
                k_tail = load_columns(K + first_key + (at + e), e, D, MAIN + TAIL == D)
                scores = tl.dot(q_tail, tl.trans(k_tail), scores, input_precision="ieee")
            higher = tl.maximum(peak, tl.max(scores, 1) * SCALE)  # a repeated key does not change it
            weights = tl.where(t[None, :] < keys, tl.exp2(scores * SCALE - higher[:, None]), 0.0)
            decay = tl.exp2(peak - higher)
            peak = higher
            total = total * decay + tl.sum(weights, 1)
            v = load_columns(V + first_key + (at + d), d, D, MAIN <= D)
            acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision="ieee")
            if TAIL > 0:
                v_tail = load_columns(V + first_key + (at + e), e, D, MAIN + TAIL == D)
                acc_tail = tl.dot(weights.to(v.dtype), v_tail, acc_tail * decay[:, None], input_precision="ieee")
        out = OUT + (rows * H + head) * D
        tl.store(out + d, acc / total[:, None], (lanes < count) & (d < D))
        if TAIL > 0:
            tl.store(out + e, acc_tail / total[:, None], (lanes < count) & (e < D))


@triton.jit
def _layer_norm(X, BRANCH, GAIN, BIAS, Y, N: tl.constexpr, EPS: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr):
    begin(PDL)
    n = tl.arange(0, BN)
    at = tl.program_id(0).to(tl.int64) * N + n
    live = n < N
    gain = tl.load(GAIN + n, live, 0.0)
    wait(PDL)
    x = tl.load(X + at, live, 0.0).to(tl.float32)
    if BRANCH is not None:
        x += tl.load(BRANCH + at, live, 0.0)
    centred = x if BIAS is None else tl.where(live, x - tl.sum(x) / N, 0.0)
    y = centred * tl.rsqrt(tl.sum(centred * centred) / N + EPS) * gain
    if BIAS is not None:
        y += tl.load(BIAS + n, live, 0.0)
    tl.store(Y + at, y, live)
    if BRANCH is not None:
        tl.store(X + at, x, live)


@triton.jit
def _rotate(
    X, ROPE, ROW: tl.constexpr, H: tl.constexpr, HALF: tl.constexpr, BH: tl.constexpr, BD: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """All heads of one row."""
    begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, BH)[:, None]
    d = tl.arange(0, BD)[None, :]
    at = X + row * ROW + head * (2 * HALF) + d
    live = (head < H) & (d < HALF)
    wait(PDL)
    cos = tl.load(ROPE + row * (2 * HALF) + d, d < HALF)
    sin = tl.load(ROPE + row * (2 * HALF) + HALF + d, d < HALF)
    first = tl.load(at, live).to(tl.float32)
    second = tl.load(at + HALF, live).to(tl.float32)
    tl.debug_barrier()  # several threads may hold one pair
    tl.store(at, first * cos - second * sin, live)
    tl.store(at + HALF, second * cos + first * sin, live)


def tile_rows(keys: int) -> int:
    return 128 if keys > 256 else 64


def plan(rows: int) -> tuple[int, int, int]:
    """Keys read at a time, warps and stages."""
    return (128, 4, 3) if rows <= 16 else (64, 4, 3)


def segment_attention(q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
    """A query's heads lie side by side, and keys and values have the same strides."""
    count, heads, width = q.shape
    main = max(16, 1 << (width.bit_length() - 1))
    tail = block(width - main) if width > main else 0
    rows = block(segments.tile_rows)
    span, warps, stages = plan(rows)
    out = q.new_empty(count, heads * width)
    launch(
        _attend, (len(segments.tiles), heads), q, k, v, segments.tiles, out, q.stride(0), *k.stride()[:2], heads, width,
        main, tail, rows, span * 2 // q.element_size(), warps=warps, stages=stages, pdl=AFTER_WAIT,
    )  # fmt: skip
    return out


def layer_norm(x: Tensor, branch: Tensor | None, gain: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """`x` is contiguous."""
    y = x.new_empty(x.shape)
    width = len(gain)
    launch(_layer_norm, (x.numel() // width,), x, branch, gain, bias, y, width, eps, block(width), pdl=AFTER_WAIT)
    return y


def rotate(heads: Tensor, rope: Tensor) -> None:
    rows, count, width = heads.shape
    blocks = triton.next_power_of_2(count), triton.next_power_of_2(width // 2)
    launch(_rotate, (rows,), heads, rope, heads.stride(0), count, width // 2, *blocks, pdl=AFTER_WAIT)
