"""Matrix products for decoding, with the norm before them and the residual or activation after them fused in."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnitriton.kernels.launch import begin, block, launch, load_columns, prefetch, swiglu, wait
from omnitriton.kernels.operands import Epilogue, Linear
from omnitriton.kernels.plans import Plan


@triton.jit
def _finish(acc, BIAS, Y, rows, M, tile, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, EPILOGUE: tl.constexpr):
    columns, live = tile * BN + tl.arange(0, BN)[None, :], rows[:, None] < M
    if BIAS is not None:
        acc += tl.load(BIAS + columns, columns < N, 0.0)
    if EPILOGUE == "swiglu":
        halves = tile * (BN // 2) + tl.arange(0, BN // 2)[None, :]
        tl.store(Y + rows[:, None] * (N // 2) + halves, swiglu(acc, BM, BN), live & (halves < N // 2))
    else:
        tl.store(Y + rows[:, None] * N + columns, acc, live & (columns < N))


@triton.jit
def _slab(P, rows, K: tl.constexpr, BK: tl.constexpr, SLICES: tl.constexpr, POLICY: tl.constexpr):
    """Whole rows: [rows, BK], or [SLICES, rows, BK / SLICES] so that each warp multiplies its own slice."""
    if SLICES == 0:
        k = tl.arange(0, BK)[None, :]
        at = P + rows[:, None] * K + k
    else:
        k = tl.arange(0, SLICES)[:, None, None] * (BK // SLICES) + tl.arange(0, BK // SLICES)[None, None, :]
        at = P + rows[None, :, None] * K + k
    if K == BK:
        return tl.load(at, eviction_policy=POLICY)
    else:
        return tl.load(at, k < K, 0.0, eviction_policy=POLICY)


@triton.jit(do_not_specialize=["M"])
def _resident(
    X, W, BIAS, Y, M, N: tl.constexpr, K: tl.constexpr, EPS: tl.constexpr, EPILOGUE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, WARPS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A few rows: BN whole rows of W are in registers before the input exists."""
    begin(PDL)
    SLICES: tl.constexpr = 0 if BM == 1 else WARPS
    rows, tile = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1)
    columns, source = tl.minimum(tile * BN + tl.arange(0, BN), N - 1), tl.minimum(rows, M - 1)
    w = _slab(W, columns, K, BK, SLICES, "evict_first")
    wait(PDL)
    x = _slab(X, source, K, BK, SLICES, "")
    if EPILOGUE == "add":
        residual = tl.load(Y + source[:, None] * N + columns[None, :])
    if BM == 1:
        acc = tl.sum(w.to(tl.float32) * x.to(tl.float32), 1)[None, :]
    else:
        acc = tl.trans(tl.sum(tl.dot(w, tl.permute(x, (0, 2, 1)), input_precision="ieee"), 0))
    if EPS is not None:
        squares = x.to(tl.float32) * x.to(tl.float32)
        total = tl.sum(squares, 1) if BM == 1 else tl.sum(tl.sum(squares, 2), 0)
        acc *= tl.rsqrt(total / K + EPS)[:, None]
    if EPILOGUE == "add":
        acc += residual
    _finish(acc, BIAS, Y, rows, M, tile, N, BM, BN, EPILOGUE)


@triton.jit(do_not_specialize=["M"])
def _tiled(
    X, W, BIAS, Y, M, N: tl.constexpr, K: tl.constexpr, EPILOGUE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SPLIT: tl.constexpr, WARPS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """More rows: a pipelined loop, whose weights are on their way to L2 before the input exists.

    With SPLIT, each program takes a part of K and stores its sum in its own plane of Y.
    It has no norm: summing the squares of a pipelined operand gave a wrong row now and then on an H100.
    """
    begin(PDL)
    SPAN: tl.constexpr = K // SPLIT
    rows, tile, part = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1), tl.program_id(2)
    if PDL > 0 and SPAN % 8 == 0:
        thread = tl.arange(0, 32 * WARPS)
        wanted = (thread < BN) & (tile * BN + thread < N) & (tl.program_id(0) == 0)
        prefetch(W + (tile * BN + thread) * K + part * SPAN, tl.where(wanted, 2 * min(SPAN, 2048), 0))
    wait(PDL)
    columns, source = tl.minimum(tile * BN + tl.arange(0, BN), N - 1), tl.minimum(rows, M - 1)
    k = part * SPAN + tl.arange(0, BK)[None, :]
    xs, ws = X + source[:, None] * K + k, W + columns[:, None] * K + k
    SWAP: tl.constexpr = BM < 64 and BN >= 64  # Hopper's tensor cores want 64 rows: let the weights supply them
    acc = tl.zeros((BN, BM) if SWAP else (BM, BN), tl.float32)
    for at in range(0, SPAN, BK):
        x, w = load_columns(xs + at, k + at, K, K % BK == 0), load_columns(ws + at, k + at, K, K % BK == 0)
        if SWAP:
            acc = tl.dot(w, tl.trans(x), acc, input_precision="ieee")
        else:
            acc = tl.dot(x, tl.trans(w), acc, input_precision="ieee")
    if SWAP:
        acc = tl.trans(acc)
    if EPILOGUE == "add":
        acc += tl.load(Y + source[:, None] * N + columns[None, :])
    _finish(acc, BIAS, Y + part * M * N, rows, M, tile, N, BM, BN, EPILOGUE)


@triton.jit(do_not_specialize=["M"])
def _add_parts(PARTS, Y, M, N: tl.constexpr, SPLIT: tl.constexpr, PDL: tl.constexpr):
    begin(PDL)
    n = tl.program_id(1) * 512 + tl.arange(0, 512)
    at = tl.program_id(0) * N + n
    wait(PDL)
    total = tl.load(Y + at, n < N).to(tl.float32)
    for part in tl.static_range(SPLIT):
        total += tl.load(PARTS + part * M * N + at, n < N)
    tl.store(Y + at, total, n < N)


@triton.jit
def _normalise(X, Y, K: tl.constexpr, EPS: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr):
    begin(PDL)
    k = tl.arange(0, BK)
    wait(PDL)
    x = tl.load(X + tl.program_id(0) * K + k, k < K, 0.0).to(tl.float32)
    tl.store(Y + tl.program_id(0) * K + k, x * tl.rsqrt(tl.sum(x * x) / K + EPS), k < K)


@triton.jit
def _embed(IDS, TABLE, Y, stride, PARTS: tl.constexpr, K: tl.constexpr, BP: tl.constexpr, PDL: tl.constexpr):
    begin(PDL)
    row, part, k = tl.program_id(0), tl.arange(0, BP)[:, None], tl.program_id(1) * 256 + tl.arange(0, 256)[None, :]
    wait(PDL)
    ids = tl.load(IDS + row * stride + part, part < PARTS, -1).to(tl.int64)
    vectors = tl.load(TABLE + ids * K + k, (ids >= 0) & (k < K), 0.0)
    tl.store(Y + row * K + k, tl.sum(vectors.to(tl.float32), 0)[None, :], k < K)


def linear(x: Tensor, layer: Linear, epilogue: Epilogue, into: Tensor | None, plan: Plan) -> Tensor:
    m, (n, k), eps = len(x), layer.weight.shape, layer.eps
    if into is None:
        columns = n // 2 if epilogue == "swiglu" else n
        into = x.new_empty(m, columns, dtype=torch.float32 if epilogue == "logits" else None)
    if eps is not None and plan.kernel == "tiled":
        x, eps = normalise(x, eps), None
    grid, operands = (
        (triton.cdiv(m, plan.rows), triton.cdiv(n, plan.columns), plan.split),
        (x, layer.weight, layer.bias),
    )
    blocks, how = (plan.rows, plan.columns, plan.depth), plan.launch
    if plan.kernel == "resident":
        launch(_resident, grid, *operands, into, m, n, k, eps, epilogue, *blocks, **how)
    elif plan.split == 1:
        launch(_tiled, grid, *operands, into, m, n, k, epilogue, *blocks, 1, **how)
    else:
        parts = x.new_empty(plan.split, m, n, dtype=torch.float32)
        launch(_tiled, grid, *operands, parts, m, n, k, "store", *blocks, plan.split, **how)
        launch(_add_parts, (m, triton.cdiv(n, 512)), parts, into, m, n, plan.split)
    return into


def normalise(x: Tensor, eps: float) -> Tensor:
    y = torch.empty_like(x)
    launch(_normalise, (len(x),), x, y, x.shape[1], eps, block(x.shape[1]))
    return y


def embed(ids: Tensor, table: Tensor) -> Tensor:
    (rows, parts), width = ids.shape, table.shape[1]
    y = table.new_empty(rows, width)
    launch(
        _embed,
        (rows, triton.cdiv(width, 256)),
        ids,
        table,
        y,
        ids.stride(0),
        parts,
        width,
        triton.next_power_of_2(parts),
    )
    return y
