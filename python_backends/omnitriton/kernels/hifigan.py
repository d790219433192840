"""Kernels for the residual blocks of HiFi-GAN's descendants, over [windows, time, channels]. See ops/flow.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnitriton.kernels import operands
from omnitriton.kernels.launch import AFTER_WAIT, begin, block, depth, launch, load_columns, sine, wait
from omnitriton.kernels.operands import WindowConv

ELEMENTS = 512  # in one program of a snake
BUSY = 132  # programs that fill a card
LARGEST_HALF = tl.constexpr(operands.LARGEST_HALF)


@triton.jit(do_not_specialize=["M", "samples", "taps", "before", "dilation"])
def _window_conv(
    X, W, BIAS, RESIDUAL, Y, M, samples, taps, before, dilation, C: tl.constexpr, N: tl.constexpr, BM: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    begin(PDL)
    rows = tl.program_id(0) // tl.cdiv(N, BN) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(0) % tl.cdiv(N, BN) * BN + tl.arange(0, BN)
    k = tl.arange(0, BK)[None, :]
    times = rows % samples
    ws = W + tl.minimum(n, N - 1)[:, None] * taps * C + k
    acc = tl.zeros((BM, BN), tl.float32)
    BLOCKS: tl.constexpr = (C + BK - 1) // BK
    wait(PDL)
    for step in range(taps * BLOCKS):
        tap = step // BLOCKS
        at = step % BLOCKS * BK
        shift = tap * dilation - before
        live = (rows < M) & (times + shift >= 0) & (times + shift < samples)
        x = tl.load(X + (rows + shift) * C + at + k, live if C % BK == 0 else live & (at + k < C), 0.0)
        w = load_columns(ws + tap * C + at, at + k, C, C % BK == 0)
        acc = tl.dot(x, tl.trans(w), acc, input_precision="ieee")
    cells = rows * N + n[None, :]
    inside = (rows < M) & (n[None, :] < N)
    acc += tl.load(BIAS + n, n < N, 0.0)[None, :]
    if RESIDUAL is not None:
        acc += tl.load(RESIDUAL + cells, inside, 0.0)
    tl.store(Y + cells, acc, inside)


@triton.jit
def _wave(x, frequency, amplitude, FAST: tl.constexpr):
    wave = sine(x * frequency, FAST)
    return x + amplitude * wave * wave


@triton.jit
def _store_narrowed(pointers, x, live):
    if pointers.dtype.element_ty == tl.float16:
        x = tl.clamp(x, -LARGEST_HALF, LARGEST_HALF, propagate_nan=tl.PropagateNan.ALL)
    tl.store(pointers, x, live)


@triton.jit(do_not_specialize=["rows"])
def _snake(X, FACTORS, Y, rows, C: tl.constexpr, FAST: tl.constexpr, B: tl.constexpr, PDL: tl.constexpr):
    begin(PDL)
    at = tl.program_id(0) * B + tl.arange(0, B)
    live = at < rows * C
    frequency = tl.load(FACTORS + at % C)
    amplitude = tl.load(FACTORS + C + at % C)
    wait(PDL)
    _store_narrowed(Y + at, _wave(tl.load(X + at, live, 0.0), frequency, amplitude, FAST), live)


@triton.jit
def _doubled(channel, t, last, TAPS, ODD: tl.constexpr, C: tl.constexpr, HALF: tl.constexpr):
    """Each input gives an even and an odd output, from every other one of the 2 * HALF taps."""
    total = tl.zeros(channel.shape, tl.float32)
    for tap in tl.static_range(HALF):
        at = tl.minimum(tl.maximum(t + (tap + ODD - HALF // 2), 0), last)
        total += tl.load(channel + at * C) * (2 * tl.load(TAPS + 2 * tap + ODD))
    return total


@triton.jit(do_not_specialize=["samples"])
def _smooth_snake(
    X, LENGTHS, FACTORS, TAPS, Y, samples, C: tl.constexpr, HALF: tl.constexpr, FAST: tl.constexpr, B: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Each output works out its own 2 * HALF samples at twice the rate, which is quicker than storing them."""
    begin(PDL)
    window = tl.program_id(1)
    at = tl.program_id(0) * B + tl.arange(0, B)
    t = at // C
    channel = X + window * samples * C + at % C
    frequency = tl.load(FACTORS + at % C)
    amplitude = tl.load(FACTORS + C + at % C)
    wait(PDL)
    last = tl.load(LENGTHS + window).to(tl.int32) - 1
    opening = _doubled(channel, 0, last, TAPS, 0, C, HALF)
    closing = _doubled(channel, last, last, TAPS, 1, C, HALF)
    inputs = ()
    for shift in tl.static_range(1 - HALF, HALF):
        inputs += (tl.load(channel + tl.minimum(tl.maximum(t + shift, 0), last) * C),)  # type: ignore[assignment]
    total = tl.zeros((B,), tl.float32)
    for tap in tl.static_range(2 * HALF):
        doubled = tl.zeros((B,), tl.float32)
        for inner in tl.static_range(HALF):
            doubled += inputs[tap // 2 + inner] * (2 * tl.load(TAPS + 2 * inner + (tap + 1) % 2))
        source = t + ((tap + 1) // 2 - HALF // 2)
        doubled = tl.where(source < 0, opening, tl.where(source > last, closing, doubled))
        total += _wave(doubled, frequency, amplitude, FAST) * tl.load(TAPS + tap)
    _store_narrowed(Y + window * samples * C + at, tl.where(t <= last, total, 0.0), at < samples * C)


def window_conv(x: Tensor, layer: WindowConv, residual: Tensor | None = None) -> Tensor:
    windows, samples, c = x.shape
    n, taps, _ = layer.weight.shape
    m = windows * samples
    y = x.new_empty(windows, samples, n, dtype=torch.float32)
    rows = 128 if m * n >= BUSY * 128 * 128 else 64
    columns = block(n, rows if n % 128 == 0 else 64)
    shape = c, n, rows, columns, depth(x, c, 64 if c % 64 == 0 or c < 64 else 32)
    grid = (triton.cdiv(m, rows) * triton.cdiv(n, columns),)
    sizes = m, samples, taps, layer.before, layer.dilation
    launch(_window_conv, grid, x, layer.weight, layer.bias, residual, y, *sizes, *shape, stages=3, pdl=AFTER_WAIT)
    return y


def snake(x: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    y = torch.empty_like(x, dtype=dtype)
    channels = x.shape[-1]
    grid = (triton.cdiv(x.numel(), ELEMENTS),)
    launch(_snake, grid, x, factors, y, x.numel() // channels, channels, _is_fast(y), ELEMENTS, pdl=AFTER_WAIT)
    return y


def smooth_snake(x: Tensor, lengths: Tensor, factors: Tensor, taps: Tensor, dtype: torch.dtype) -> Tensor:
    windows, samples, channels = x.shape
    y = torch.empty_like(x, dtype=dtype)
    grid = triton.cdiv(samples * channels, ELEMENTS), windows
    shape = channels, len(taps) // 2, _is_fast(y), ELEMENTS
    launch(_smooth_snake, grid, x, lengths, factors, taps, y, samples, *shape, pdl=AFTER_WAIT)
    return y


def _is_fast(y: Tensor) -> bool:
    """The card's own sine is as exact as a 16-bit result."""
    return y.is_cuda and y.element_size() == 2
