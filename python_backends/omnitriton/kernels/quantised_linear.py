"""Products with a quantised matrix. Only the weights are quantised: they are widened in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnitriton.kernels.dequantise import dot_words, load_quantised, load_words, operands
from omnitriton.kernels.launch import begin, block, depth, launch, load_columns, wait
from omnitriton.kernels.linear import add_parts, finish, new_output, normalise
from omnitriton.kernels.operands import Epilogue, Linear, QuantisedMatrix

FEW_ROWS = 2  # that each read the weights for themselves
MOST_ROWS = 128  # beyond this, it is quicker to widen the whole matrix for the matrix library
MOST_PARTS = 8
SHORTEST_PART = 512  # columns
OUTPUTS = 8  # of a program of `_by_row`


@triton.jit
def _load_row(X, GAIN, k, K: tl.constexpr, BK: tl.constexpr):
    """After the gain, and its sum of squares before."""
    x = load_columns(X + k, k, K, K % BK == 0).to(tl.float32)
    squares = tl.sum(x * x)
    if GAIN is not None:
        x *= load_columns(GAIN + k, k, K, K % BK == 0).to(tl.float32)
    return x, squares


@triton.jit(do_not_specialize=["M"])
def _by_row(
    X, W, SCALES, ZEROS, ENCODING: tl.constexpr, GROUP: tl.constexpr, GAIN, BIAS, Y, M, N: tl.constexpr,
    K: tl.constexpr, EPS: tl.constexpr, EPILOGUE: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """BN outputs of one row. The first BK columns of W are in registers before the input exists."""
    begin(PDL)
    tile = tl.program_id(0)
    row = tl.program_id(1)
    columns = tl.minimum(tile * BN + tl.arange(0, BN), N - 1)
    k = tl.arange(0, BK)[None, :]
    words, scales, zeros = load_words(W, SCALES, ZEROS, ENCODING, GROUP, columns[:, None, None], 0, K, BK)
    wait(PDL)
    x, squares = _load_row(X + row * K, GAIN, k, K, BK)
    acc = dot_words(words, scales, zeros, x, ENCODING, 1, BK)
    for first in range(BK, K, BK):
        words, scales, zeros = load_words(W, SCALES, ZEROS, ENCODING, GROUP, columns[:, None, None], first, K, BK)
        x, more_squares = _load_row(X + row * K, GAIN, first + k, K, BK)
        acc += dot_words(words, scales, zeros, x, ENCODING, 1, BK)
        squares += more_squares
    if EPS is not None:
        acc *= tl.rsqrt(squares / K + EPS)
    if EPILOGUE == "add":
        acc += tl.load(Y + row * N + columns)
    finish(acc[None, :], BIAS, Y, row + tl.arange(0, 1), M, tile, N, 1, BN, EPILOGUE)


@triton.jit(do_not_specialize=["M"])
def _tiled(
    X, W, SCALES, ZEROS, ENCODING: tl.constexpr, GROUP: tl.constexpr, BIAS, Y, M, N: tl.constexpr, K: tl.constexpr,
    EPILOGUE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SPLIT: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """With SPLIT, each program takes a part of K and stores its sum in its own plane of Y."""
    begin(PDL)
    SPAN: tl.constexpr = (K + SPLIT * BK - 1) // (SPLIT * BK) * BK
    part = tl.program_id(2)
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    tile = tl.program_id(1)
    columns = tl.minimum(tile * BN + tl.arange(0, BN), N - 1)
    source = rows % M
    k = tl.arange(0, BK)[None, :]
    acc = tl.zeros((BN, BM), tl.float32)
    wait(PDL)
    for first in range(part * SPAN, tl.minimum((part + 1) * SPAN, K), BK):
        x = load_columns(X + source[:, None] * K + first + k, first + k, K, K % BK == 0)
        w = load_quantised(W, SCALES, ZEROS, ENCODING, GROUP, columns, first, K, BN, BK)
        acc = tl.dot(w.to(x.dtype), tl.trans(x), acc, input_precision="ieee")
    out = tl.trans(acc)
    if EPILOGUE == "add":
        out += tl.load(Y + source[:, None] * N + columns[None, :])
    finish(out, BIAS, Y + part * M * N, rows, M, tile, N, BM, BN, EPILOGUE)


@triton.jit
def _widen(
    W, SCALES, ZEROS, ENCODING: tl.constexpr, GROUP: tl.constexpr, Y, N: tl.constexpr, K: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    begin(PDL)
    rows = tl.minimum(tl.program_id(0) * BN + tl.arange(0, BN), N - 1)
    first = tl.program_id(1) * BK
    k = first + tl.arange(0, BK)[None, :]
    w = load_quantised(W, SCALES, ZEROS, ENCODING, GROUP, rows, first, K, BN, BK)
    wait(PDL)
    tl.store(Y + rows[:, None] * K + k, w, k < K)


def linear(x: Tensor, layer: Linear, matrix: QuantisedMatrix, epilogue: Epilogue, into: Tensor | None) -> Tensor:
    m = len(x)
    (n, k) = matrix.shape
    into = new_output(x, n, epilogue) if into is None else into
    if m > FEW_ROWS:
        _launch_tiled(inputs(x, matrix, layer.eps), matrix, layer.bias, into, epilogue)
        return into
    gain = matrix.gain
    eps = layer.eps
    if matrix.order is not None:
        x = inputs(x, matrix, eps)
        gain = eps = None
    bk = block(k, 4096)
    warps = min(max(bk // 256, 1), 8)  # each thread has eight inputs or more, and all the outputs
    arguments = x, *operands(matrix), gain, layer.bias, into, m, n, k, eps, epilogue
    launch(_by_row, (triton.cdiv(n, OUTPUTS), m), *arguments, OUTPUTS, bk, warps=warps)
    return into


def add_in_parts(x: Tensor, matrix: QuantisedMatrix, into: Tensor, eps: float) -> Tensor:
    """As `linear.add_in_parts`. Widening takes a program so long that a narrow matrix must be divided among more."""
    (n, k) = matrix.shape
    parts = x.new_empty(max(1, min(MOST_PARTS, k // SHORTEST_PART)), len(x), n, dtype=torch.float32)
    _launch_tiled(inputs(x, matrix, None), matrix, None, parts, "store", len(parts))
    return add_parts(parts, into, eps)


def _launch_tiled(
    x: Tensor, matrix: QuantisedMatrix, bias: Tensor | None, out: Tensor, epilogue: Epilogue, split: int = 1
) -> None:
    """It does not overlap the kernel before it, or its few long programs might crowd whichever processors are free."""
    m = len(x)
    (n, k) = matrix.shape
    bm = block(m, 64)
    bn, bk = (64, 128) if bm == 64 or n * split >= 8192 else (32, 256)
    grid = triton.cdiv(m, bm), triton.cdiv(n, bn), split
    arguments = x, *operands(matrix), bias, out, m, n, k, epilogue
    launch(_tiled, grid, *arguments, bm, bn, depth(x, k, bk), split, stages=3, pdl=0)


def inputs(x: Tensor, matrix: QuantisedMatrix, eps: float | None) -> Tensor:
    """What the matrix's values are multiplied by: `x` after its norm and its gain, in the values' order."""
    x = x if eps is None else normalise(x, eps)
    x = x if matrix.gain is None else x * matrix.gain
    return x if matrix.order is None else x.index_select(1, matrix.order)


def widen(matrix: QuantisedMatrix, dtype: torch.dtype) -> Tensor:
    """With no gain, and in the values' order."""
    (n, k) = matrix.shape
    y = matrix.words.new_empty(n, k, dtype=dtype)
    bk = block(k, 512)
    launch(_widen, (triton.cdiv(n, 16), triton.cdiv(k, bk)), *operands(matrix), y, n, k, 16, bk)
    return y
