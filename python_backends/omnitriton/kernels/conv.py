"""Streaming convolutions as implicit matrix products. One call serves chunks of any lengths, laid end to end."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnitriton.kernels.launch import begin, block, depth, launch, load_columns, sine, wait
from omnitriton.kernels.operands import Conv
from omnitriton.kernels.plans import Plan


@triton.jit
def _place(STATE, FRAMES, rows, rate, dilation, skip, C: tl.constexpr, TAPS: tl.constexpr):
    """Each row's index in its chunk and in its stream, and where it would lie if it followed the stream's state."""
    frame = FRAMES + rows // rate * 4  # the columns are `operands.Frame`
    in_chunk = tl.load(frame + 1) * rate + rows % rate
    in_stream = tl.minimum(tl.load(frame + 2), 4096) * rate + rows % rate - skip  # capped, or it overflows
    return in_chunk, in_stream, STATE + ((tl.load(frame) + 1) * (TAPS - 1) * dilation + in_chunk) * C


@triton.jit
def _finish(acc, BIAS, SNAKE, RESIDUAL, RAW, rows, n, M, N: tl.constexpr, FAST: tl.constexpr):
    columns = n[None, :]
    cells = rows[:, None] * N + columns
    inside = (rows[:, None] < M) & (columns < N)
    acc += tl.load(BIAS + columns, columns < N, 0.0)
    if RESIDUAL is not None:
        acc += tl.load(RESIDUAL + cells, inside, 0.0)
    if RAW is not None:
        tl.store(RAW + cells, acc, inside)
    if SNAKE is not None:
        wave = sine(acc * tl.load(SNAKE + columns, columns < N, 0.0), FAST)
        acc += tl.load(SNAKE + N + columns, columns < N, 0.0) * wave * wave
    return acc


@triton.jit(do_not_specialize=["M", "rate", "dilation", "skip"])
def _conv(
    X, W, BIAS, SNAKE, STATE, FRAMES, RESIDUAL, RAW, Y, M, rate, dilation, skip, C: tl.constexpr, N: tl.constexpr,
    TAPS: tl.constexpr, FAST: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """X has `rate` rows for each frame. A tap that reaches back before its chunk reads the stream's STATE."""
    begin(PDL)
    rows = tl.program_id(0) // tl.cdiv(N, BN) * BM + tl.arange(0, BM)
    n = tl.program_id(0) % tl.cdiv(N, BN) * BN
    n = n + tl.arange(0, BN)
    source = tl.minimum(rows, M - 1)
    k = tl.arange(0, BK)[None, :]
    xs = X + source * C
    ws = W + tl.minimum(n, N - 1)[:, None] * (TAPS * C) + k
    if TAPS > 1:
        in_chunk, in_stream, history = _place(STATE, FRAMES, source, rate, dilation, skip, C, TAPS)
    acc = tl.zeros((BM, BN), tl.float32)
    BLOCKS: tl.constexpr = (C + BK - 1) // BK
    wait(PDL)
    for step in range(TAPS * BLOCKS):
        tap = step // BLOCKS
        at = step % BLOCKS * BK
        if TAPS > 1:
            back = (TAPS - 1 - tap) * dilation
            starts = tl.where(in_chunk >= back, xs, history) - back * C
            live = (in_stream >= back)[:, None]
            x = tl.load(starts[:, None] + at + k, live if C % BK == 0 else live & (at + k < C), 0.0)
        else:
            x = load_columns(xs[:, None] + at + k, at + k, C, C % BK == 0)
        w = load_columns(ws + tap * C + at, at + k, C, C % BK == 0)
        acc = tl.dot(x, tl.trans(w), acc, input_precision="ieee")
    acc = _finish(acc, BIAS, SNAKE, RESIDUAL, RAW, rows, n, M, N, FAST)
    tl.store(Y + rows[:, None] * N + n[None, :], acc, (rows[:, None] < M) & (n[None, :] < N))


@triton.jit
def _mix(main, tail, MIX, BIAS, SNAKE, RESIDUAL, Y, rows, n, M, C: tl.constexpr, FAST: tl.constexpr):
    """Columns `n` of a convolution of one tap, whose input is in two parts."""
    weights = MIX + n[:, None] * C
    acc = tl.dot(main, tl.trans(tl.load(weights + tl.arange(0, 2 * C // 3)[None, :])), input_precision="ieee")
    w = tl.load(weights + 2 * C // 3 + tl.arange(0, C // 3)[None, :])
    acc = tl.dot(tail, tl.trans(w), acc, input_precision="ieee")
    acc = _finish(acc, BIAS, SNAKE, RESIDUAL, RESIDUAL, rows, n, M, C, FAST)
    tl.store(Y + rows[:, None] * C + n[None, :], acc, rows[:, None] < M)


@triton.jit(do_not_specialize=["M", "rate", "dilation", "skip"])
def _residual_unit(
    X, W, BIAS, SNAKE, MIX, MIX_BIAS, MIX_SNAKE, STATE, FRAMES, RESIDUAL, Y, M, rate, dilation, skip, C: tl.constexpr,
    TAPS: tl.constexpr, FAST: tl.constexpr, BM: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`_conv` twice, the second of one tap. A program has all channels, as two thirds and one: both powers of 2."""
    begin(PDL)
    THIRD: tl.constexpr = C // 3
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    source = tl.minimum(rows, M - 1)
    n_main = tl.arange(0, 2 * THIRD)
    n_tail = 2 * THIRD + tl.arange(0, THIRD)
    k = tl.arange(0, THIRD)[None, :]
    xs = X + source * C
    in_chunk, in_stream, history = _place(STATE, FRAMES, source, rate, dilation, skip, C, TAPS)
    main = tl.zeros((BM, 2 * THIRD), tl.float32)
    tail = tl.zeros((BM, THIRD), tl.float32)
    wait(PDL)
    for step in range(TAPS * 3):
        back = (TAPS - 1 - step // 3) * dilation
        starts = tl.where(in_chunk >= back, xs, history) - back * C
        x = tl.load(starts[:, None] + step % 3 * THIRD + k, (in_stream >= back)[:, None], 0.0)
        ws = W + step * THIRD + k
        main = tl.dot(x, tl.trans(tl.load(ws + n_main[:, None] * (TAPS * C))), main, input_precision="ieee")
        tail = tl.dot(x, tl.trans(tl.load(ws + n_tail[:, None] * (TAPS * C))), tail, input_precision="ieee")
    main = _finish(main, BIAS, SNAKE, None, None, rows, n_main, M, C, FAST).to(X.dtype.element_ty)
    tail = _finish(tail, BIAS, SNAKE, None, None, rows, n_tail, M, C, FAST).to(X.dtype.element_ty)
    for third in tl.static_range(3):
        _mix(main, tail, MIX, MIX_BIAS, MIX_SNAKE, RESIDUAL, Y, rows, third * THIRD + tl.arange(0, THIRD), M, C, FAST)


@triton.jit(do_not_specialize=["rate", "history"])
def _carry(X, STATE, FRAMES, rate, history, C: tl.constexpr, BH: tl.constexpr, PDL: tl.constexpr):
    """For a frame that ends its chunk: the stream's state becomes its latest `history` inputs."""
    begin(PDL)
    frame = FRAMES + tl.program_id(0) * 4
    c = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    state = STATE + tl.load(frame) * history * C
    length = (tl.load(frame + 1) + 1) * rate
    last = tl.load(frame + 3)
    wait(PDL)
    if last != 0:
        h = tl.arange(0, BH)[:, None]
        live = (h < history) & (c < C)
        fresh = history - h <= length
        new = tl.load(X + ((tl.program_id(0) + 1) * rate - history + h) * C + c, live & fresh, 0.0)
        old = tl.load(state + (h + length) * C + c, live & ~fresh, 0.0)
        tl.debug_barrier()
        tl.store(state + h * C + c, tl.where(fresh, new, old), live)


def conv(x: Tensor, layer: Conv, frames: Tensor, residual: Tensor | None, raw: Tensor | None, plan: Plan) -> Tensor:
    m = len(x)
    (n, taps, c) = layer.weight.shape
    history = layer.state.shape[1]
    y = x.new_empty(m, n, dtype=torch.float32 if n == 1 else None)
    rate = m // len(frames)
    launch(
        _conv, (triton.cdiv(m, plan.rows) * triton.cdiv(n, plan.columns),), x, layer.weight, layer.bias, layer.snake,
        layer.state if history else None, frames, residual, raw, y, m, rate, layer.dilation, layer.skip, c, n, taps,
        x.element_size() == 2, plan.rows, plan.columns, depth(x, c, plan.depth), **plan.launch,
    )  # fmt: skip
    _carry_state(x, layer, frames)
    return y


def residual_unit(x: Tensor, wide: Conv, mix: Conv, frames: Tensor, residual: Tensor, plan: Plan) -> Tensor:
    (m, c) = x.shape
    y = torch.empty_like(x)
    launch(
        _residual_unit, (triton.cdiv(m, plan.rows),), x, wide.weight, wide.bias, wide.snake, mix.weight, mix.bias,
        mix.snake, wide.state, frames, residual, y, m, m // len(frames), wide.dilation, wide.skip, c,
        wide.weight.shape[1], x.element_size() == 2, plan.rows, **plan.launch,
    )  # fmt: skip
    _carry_state(x, wide, frames)
    return y


def _carry_state(x: Tensor, layer: Conv, frames: Tensor) -> None:
    (m, c) = x.shape
    if history := layer.state.shape[1]:
        grid = len(frames), triton.cdiv(c, 128)
        launch(_carry, grid, x, layer.state, frames, m // len(frames), history, c, block(history))
