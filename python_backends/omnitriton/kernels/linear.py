"""Matrix products for decoding, with the norm before them and the residual or activation after them fused in."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnitriton.kernels.launch import begin, block, geglu, gelu, launch, load_columns, prefetch, swiglu, wait
from omnitriton.kernels.operands import GATED, Epilogue, Linear
from omnitriton.kernels.plans import Plan


@triton.jit
def finish(acc, BIAS, Y, rows, M, tile, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, EPILOGUE: tl.constexpr):
    columns = tile * BN + tl.arange(0, BN)[None, :]
    live = rows[:, None] < M
    if BIAS is not None:
        acc += tl.load(BIAS + columns, columns < N, 0.0)
    if EPILOGUE == "swiglu":
        halves = tile * (BN // 2) + tl.arange(0, BN // 2)[None, :]
        tl.store(Y + rows[:, None] * (N // 2) + halves, swiglu(acc, BM, BN), live & (halves < N // 2))
    elif EPILOGUE == "geglu":
        halves = tile * (BN // 2) + tl.arange(0, BN // 2)[None, :]
        tl.store(Y + rows[:, None] * (N // 2) + halves, geglu(acc, BM, BN), live & (halves < N // 2))
    else:
        if EPILOGUE == "gelu":
            acc = gelu(acc)
        tl.store(Y + rows[:, None] * N + columns, acc, live & (columns < N))


@triton.jit
def _slab(P, rows, K: tl.constexpr, FROM: tl.constexpr, BK: tl.constexpr, SLICES: tl.constexpr, POLICY: tl.constexpr):
    """BK columns of each row: [rows, BK], or [SLICES, rows, BK / SLICES] so that each warp multiplies its own slice."""
    if SLICES == 0:
        k = FROM + tl.arange(0, BK)[None, :]
        at = P + rows[:, None] * K + k
    else:
        k = FROM + tl.arange(0, SLICES)[:, None, None] * (BK // SLICES) + tl.arange(0, BK // SLICES)[None, None, :]
        at = P + rows[None, :, None] * K + k
    if FROM + BK <= K:
        return tl.load(at, eviction_policy=POLICY)
    else:
        return tl.load(at, k < K, 0.0, eviction_policy=POLICY)


@triton.jit
def _squares(x, BM: tl.constexpr):
    squares = x.to(tl.float32) * x.to(tl.float32)
    return tl.sum(squares, 1) if BM == 1 else tl.sum(tl.sum(squares, 2), 0)


@triton.jit(do_not_specialize=["M"])
def _resident(
    X, W, BIAS, Y, M, N: tl.constexpr, K: tl.constexpr, EPS: tl.constexpr, EPILOGUE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, WARPS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A few rows: BN whole rows of W are in registers before the input exists.

    A block is a power of two, so a row of up to three quarters of BK is held as its half and its quarter.
    """
    begin(PDL)
    SLICES: tl.constexpr = 0 if BM == 1 else WARPS
    TAIL: tl.constexpr = BK // 4 if 4 * K <= 3 * BK and BK >= 64 * WARPS else 0
    MAIN: tl.constexpr = BK // 2 if TAIL else BK
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    tile = tl.program_id(1)
    columns = tl.minimum(tile * BN + tl.arange(0, BN), N - 1)
    source = tl.minimum(rows, M - 1)
    w = _slab(W, columns, K, 0, MAIN, SLICES, "evict_first")
    if TAIL:
        w_tail = _slab(W, columns, K, MAIN, TAIL, SLICES, "evict_first")
    wait(PDL)
    x = _slab(X, source, K, 0, MAIN, SLICES, "")
    if TAIL:
        x_tail = _slab(X, source, K, MAIN, TAIL, SLICES, "")
    if EPILOGUE == "add":
        residual = tl.load(Y + source[:, None] * N + columns[None, :])
    if BM == 1:
        acc = tl.sum(w.to(tl.float32) * x.to(tl.float32), 1)[None, :]
        if TAIL:
            acc += tl.sum(w_tail.to(tl.float32) * x_tail.to(tl.float32), 1)[None, :]
    else:
        slices = tl.dot(w, tl.permute(x, (0, 2, 1)), input_precision="ieee")
        if TAIL:
            slices = tl.dot(w_tail, tl.permute(x_tail, (0, 2, 1)), slices, input_precision="ieee")
        acc = tl.trans(tl.sum(slices, 0))
    if EPS is not None:
        total = _squares(x, BM)
        if TAIL:
            total += _squares(x_tail, BM)
        acc *= tl.rsqrt(total / K + EPS)[:, None]
    if EPILOGUE == "add":
        acc += residual
    finish(acc, BIAS, Y, rows, M, tile, N, BM, BN, EPILOGUE)


@triton.jit(do_not_specialize=["M"])
def _tiled(
    X, W, BIAS, Y, M, N: tl.constexpr, K: tl.constexpr, EPILOGUE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SPLIT: tl.constexpr, AHEAD: tl.constexpr,
    WARPS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """More rows: a pipelined loop, whose weights are on their way to L2 before the input exists.

    With SPLIT, each program takes a part of K and stores its sum in its own plane of Y.
    It has no norm: summing the squares of a pipelined operand gave a wrong row now and then on an H100.
    """
    begin(PDL)
    SPAN: tl.constexpr = K // SPLIT
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    tile = tl.program_id(1)
    part = tl.program_id(2)
    if PDL > 0 and SPAN % 8 == 0:
        thread = tl.arange(0, 32 * WARPS)
        wanted = (thread < BN) & (tile * BN + thread < N) & (tl.program_id(0) == 0)
        prefetch(W + (tile * BN + thread) * K + part * SPAN, tl.where(wanted, 2 * min(SPAN, AHEAD), 0))
    wait(PDL)
    columns = tl.minimum(tile * BN + tl.arange(0, BN), N - 1)
    source = rows % M  # if all the padding read one row, its requests would queue for one part of L2
    k = part * SPAN + tl.arange(0, BK)[None, :]
    xs = X + source[:, None] * K + k
    ws = W + columns[:, None] * K + k
    SWAP: tl.constexpr = BM < 64 and BN >= 64  # Hopper's tensor cores want 64 rows: let the weights supply them
    acc = tl.zeros((BN, BM) if SWAP else (BM, BN), tl.float32)
    for at in range(0, SPAN, BK):
        x = load_columns(xs + at, k + at, K, K % BK == 0)
        w = load_columns(ws + at, k + at, K, K % BK == 0)
        if SWAP:
            acc = tl.dot(w, tl.trans(x), acc, input_precision="ieee")
        else:
            acc = tl.dot(x, tl.trans(w), acc, input_precision="ieee")
    if SWAP:
        acc = tl.trans(acc)
    if EPILOGUE == "add":
        acc += tl.load(Y + source[:, None] * N + columns[None, :])
    finish(acc, BIAS, Y + part * M * N, rows, M, tile, N, BM, BN, EPILOGUE)


@triton.jit(do_not_specialize=["M"])
def _add_parts(
    PARTS, Y, NORMED, M, N: tl.constexpr, SPLIT: tl.constexpr, EPS: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr
):
    """One row. Having all of it, this normalises it too."""
    begin(PDL)
    n = tl.arange(0, BN)
    at = tl.program_id(0) * N + n
    wait(PDL)
    total = tl.load(Y + at, n < N, 0.0).to(tl.float32)
    for part in tl.static_range(SPLIT):
        total += tl.load(PARTS + part * M * N + at, n < N, 0.0)
    tl.store(Y + at, total, n < N)
    tl.store(NORMED + at, total * tl.rsqrt(tl.sum(total * total) / N + EPS), n < N)


@triton.jit
def _normalise(X, Y, K: tl.constexpr, EPS: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr):
    begin(PDL)
    k = tl.arange(0, BK)
    wait(PDL)
    x = tl.load(X + tl.program_id(0) * K + k, k < K, 0.0).to(tl.float32)
    tl.store(Y + tl.program_id(0) * K + k, x * tl.rsqrt(tl.sum(x * x) / K + EPS), k < K)


@triton.jit
def _swiglu(PAIRS, Y, N: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr):
    begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    halves = tl.program_id(1) * (BN // 2) + tl.arange(0, BN // 2)[None, :]
    wait(PDL)
    pairs = tl.load(PAIRS + row * N + columns, columns < N, 0.0).to(tl.float32)
    tl.store(Y + row * (N // 2) + halves, swiglu(pairs, 1, BN), halves < N // 2)


@triton.jit
def _add_normalised(BRANCH, GAIN, Y, NORMED, N: tl.constexpr, EPS: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr):
    begin(PDL)
    n = tl.arange(0, BN)
    at = tl.program_id(0) * N + n
    gain = tl.load(GAIN + n, n < N, 0.0).to(tl.float32)
    wait(PDL)
    branch = tl.load(BRANCH + at, n < N, 0.0).to(tl.float32)
    total = tl.load(Y + at, n < N, 0.0).to(tl.float32)
    total += branch * tl.rsqrt(tl.sum(branch * branch) / N + EPS) * gain
    tl.store(Y + at, total, n < N)
    tl.store(NORMED + at, total * tl.rsqrt(tl.sum(total * total) / N + EPS), n < N)


@triton.jit
def _embed(IDS, TABLE, Y, stride, PARTS: tl.constexpr, K: tl.constexpr, BP: tl.constexpr, PDL: tl.constexpr):
    begin(PDL)
    row = tl.program_id(0)
    part = tl.arange(0, BP)[:, None]
    k = tl.program_id(1) * 256 + tl.arange(0, 256)[None, :]
    wait(PDL)
    ids = tl.load(IDS + row * stride + part, part < PARTS, -1).to(tl.int64)
    vectors = tl.load(TABLE + ids * K + k, (ids >= 0) & (k < K), 0.0)
    tl.store(Y + row * K + k, tl.sum(vectors.to(tl.float32), 0)[None, :], k < K)


def linear(x: Tensor, layer: Linear, epilogue: Epilogue, into: Tensor | None, plan: Plan) -> Tensor:
    m = len(x)
    (n, k) = layer.weight.shape
    eps = layer.eps
    into = new_output(x, n, epilogue) if into is None else into
    operands: tuple[object, ...]
    if plan.split > 1:
        add_in_parts(x, layer, into, 1e-6, plan)
    elif plan.kernel == "resident":
        operands = x, layer.weight, layer.bias, into, m, n, k, eps, epilogue
        launch(_resident, plan.grid(m, n), *operands, *plan.blocks, **plan.launch)
    else:
        operands = x if eps is None else normalise(x, eps), layer.weight, layer.bias, into, m, n, k, epilogue
        launch(_tiled, plan.grid(m, n), *operands, *plan.blocks, 1, plan.ahead, **plan.launch)
    return into


def new_output(x: Tensor, outputs: int, epilogue: Epilogue) -> Tensor:
    columns = outputs // 2 if epilogue in GATED else outputs
    return x.new_empty(len(x), columns, dtype=torch.float32 if epilogue == "logits" else None)


def add_in_parts(x: Tensor, layer: Linear, into: Tensor, eps: float, plan: Plan) -> Tensor:
    """Adds the product, split along its inner axis, to `into`. Returns that sum normalised."""
    m = len(x)
    (n, k) = layer.weight.shape
    parts = x.new_empty(plan.split, m, n, dtype=torch.float32)
    operands = x, layer.weight, None, parts, m, n, k, "store"
    launch(_tiled, plan.grid(m, n), *operands, *plan.blocks, plan.split, plan.ahead, **plan.launch)
    return add_parts(parts, into, eps)


def add_parts(parts: Tensor, into: Tensor, eps: float) -> Tensor:
    (split, m, n) = parts.shape
    normed = torch.empty_like(into)
    launch(_add_parts, (m,), parts, into, normed, m, n, split, eps, block(n), warps=8)
    return normed


def add_normalised(branch: Tensor, gain: Tensor, into: Tensor, eps: float) -> Tensor:
    normed = torch.empty_like(into)
    launch(_add_normalised, (len(into),), branch, gain, into, normed, len(gain), eps, block(len(gain)), warps=8)
    return normed


def normalise(x: Tensor, eps: float) -> Tensor:
    y = torch.empty_like(x)
    launch(_normalise, (len(x),), x, y, x.shape[1], eps, block(x.shape[1]))
    return y


def gate(pairs: Tensor) -> Tensor:
    """SwiGLU, after a product by the matrix library."""
    (m, n) = pairs.shape
    y = pairs.new_empty(m, n // 2)
    width = block(n, 2048)
    launch(_swiglu, (m, triton.cdiv(n, width)), pairs, y, n, width)
    return y


def embed(ids: Tensor, table: Tensor) -> Tensor:
    (rows, parts) = ids.shape
    width = table.shape[1]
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
