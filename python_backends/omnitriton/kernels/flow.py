"""Kernels for flow-matching voices. ops/flow.py defines what each computes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnitriton.kernels.launch import begin, block, launch, wait

TILE = 64  # frames of queries, and of keys
SAMPLES = 512  # in one program of a filter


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


@triton.jit(do_not_specialize=["frames"])
def _rotate(QKV, ANGLES, frames, ROW: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, PDL: tl.constexpr):
    """One frame's first query and first key, which lie side by side and have D pairs together."""
    begin(PDL)
    pair = tl.arange(0, BD)
    at = QKV + tl.program_id(0) * ROW + 2 * pair
    live = pair < D
    wait(PDL)
    angles = tl.load(ANGLES + tl.program_id(0) % frames * (D // 2) + pair % (D // 2))
    cos = tl.cos(angles)
    sin = tl.sin(angles)
    real = tl.load(at, live).to(tl.float32)
    imaginary = tl.load(at + 1, live).to(tl.float32)
    tl.debug_barrier()  # several threads may hold one pair
    tl.store(at, real * cos - imaginary * sin, live)
    tl.store(at + 1, imaginary * cos + real * sin, live)


@triton.jit(do_not_specialize=["frames", "back", "ahead"])
def _attend(
    QKV, LENGTHS, OUT, frames, back, ahead, BLOCK: tl.constexpr, H: tl.constexpr, D: tl.constexpr, BD: tl.constexpr,
    BT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One head of one tile of a window. It reads only the keys that some frame of the tile can see."""
    begin(PDL)
    first = tl.program_id(0) * BT
    head = tl.program_id(1)
    window = tl.program_id(2)
    rows = first + tl.arange(0, BT)[:, None]
    d = tl.arange(0, BD)[None, :]
    base = QKV + (window * frames * H + head) * 3 * D + d
    mine = (rows < frames) & (d < D)
    wait(PDL)
    low = tl.maximum(first // BLOCK - back, 0) * BLOCK
    high = tl.minimum(((first + BT - 1) // BLOCK + ahead + 1) * BLOCK, tl.load(LENGTHS + window).to(tl.int32))
    earliest = (rows // BLOCK - back) * BLOCK
    latest = tl.minimum((rows // BLOCK + ahead + 1) * BLOCK, high)
    q = tl.load(base + rows * (3 * H * D), mine, 0.0)
    peak = tl.full((BT,), -1e30, tl.float32)
    total = tl.zeros((BT,), tl.float32)
    acc = tl.zeros((BT, BD), tl.float32)
    for start in range(low, high, BT):
        t = start + tl.arange(0, BT)
        at = base + t[:, None] * (3 * H * D)
        live = (t[:, None] < high) & (d < D)
        keys = tl.load(at + D, live, 0.0)
        values = tl.load(at + 2 * D, live, 0.0)
        visible = (t[None, :] >= earliest) & (t[None, :] < latest)
        scores = tl.where(visible, tl.dot(q, tl.trans(keys), input_precision="ieee") * D**-0.5, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - higher[:, None])
        decay = tl.exp(peak - higher)
        acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], input_precision="ieee")
        peak = higher
        total = total * decay + tl.sum(weights, 1)
    tl.store(OUT + ((window * frames + rows) * H + head) * D + d, acc / tl.maximum(total, 1e-30)[:, None], mine)


@triton.jit(do_not_specialize=["frames"])
def _mix_grouped(
    X, W, BIAS, Y, frames, N: tl.constexpr, G: tl.constexpr, TAPS: tl.constexpr, BG: tl.constexpr, BT: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """One group of G channels, for one tile of a window."""
    begin(PDL)
    rows = tl.program_id(0) * BT + tl.arange(0, BT)[:, None]
    first = tl.program_id(1) * G
    g = tl.arange(0, BG)
    cells = (tl.program_id(2) * frames + rows) * N + first + g[None, :]
    live = (rows < frames) & (g[None, :] < G)
    ws = W + (first + tl.minimum(g, G - 1))[:, None] * (TAPS * G) + g[None, :]
    acc = tl.zeros((BT, BG), tl.float32)
    wait(PDL)
    for tap in range(TAPS):
        x = tl.load(X + cells - (TAPS - 1 - tap) * N, live & (rows >= TAPS - 1 - tap), 0.0)
        acc = tl.dot(x, tl.trans(tl.load(ws + tap * G, g[None, :] < G, 0.0)), acc, input_precision="ieee")
    acc += tl.load(BIAS + first + g, g < G, 0.0)[None, :]
    grown = tl.exp(tl.minimum(acc, 20.0))
    tl.store(Y + cells, acc * (1 - 2 / (grown * (grown + 2) + 2)), live)  # mish


@triton.jit
def _snake(x, frequency, amplitude):
    wave = tl.sin(x * frequency)
    return x + amplitude * wave * wave


@triton.jit(do_not_specialize=["channels", "samples"])
def _double(X, LENGTHS, TAPS, SNAKE, Y, channels, samples, HALF: tl.constexpr, BT: tl.constexpr, PDL: tl.constexpr):
    """Each input gives an even and an odd output, from every other one of the 2 * HALF taps."""
    begin(PDL)
    row = tl.program_id(0)
    t = tl.program_id(1) * BT + tl.arange(0, BT)
    wait(PDL)
    last = tl.load(LENGTHS + row // channels).to(tl.int32) - 1
    even = tl.zeros((BT,), tl.float32)
    odd = tl.zeros((BT,), tl.float32)
    for tap in tl.static_range(HALF + 1):
        x = 2 * tl.load(X + row * samples + tl.minimum(tl.maximum(t + tap - HALF // 2, 0), last))
        if tap < HALF:
            even += x * tl.load(TAPS + 2 * tap)
        if tap > 0:
            odd += x * tl.load(TAPS + 2 * tap - 1)
    frequency = tl.load(SNAKE + row % channels)
    amplitude = tl.load(SNAKE + channels + row % channels)
    tl.store(Y + 2 * (row * samples + t), _snake(even, frequency, amplitude), t < samples)
    tl.store(Y + 2 * (row * samples + t) + 1, _snake(odd, frequency, amplitude), t < samples)


@triton.jit(do_not_specialize=["channels", "samples"])
def _halve(X, LENGTHS, TAPS, Y, channels, samples, HALF: tl.constexpr, BT: tl.constexpr, PDL: tl.constexpr):
    begin(PDL)
    row = tl.program_id(0)
    t = tl.program_id(1) * BT + tl.arange(0, BT)
    wait(PDL)
    length = tl.load(LENGTHS + row // channels).to(tl.int32)
    total = tl.zeros((BT,), tl.float32)
    for tap in tl.static_range(2 * HALF):
        at = tl.minimum(tl.maximum(2 * t + tap + 1 - HALF, 0), 2 * length - 1)
        total += tl.load(X + 2 * row * samples + at) * tl.load(TAPS + tap)
    tl.store(Y + row * samples + t, tl.where(t < length, total, 0.0), t < samples)


def adaptive_norm(
    x: Tensor, branch: Tensor | None, gate: Tensor | None, scale: Tensor, shift: Tensor, eps: float, dtype: torch.dtype
) -> Tensor:
    y = torch.empty_like(x, dtype=dtype)
    width = x.shape[-1]
    launch(_modulate, (x.numel() // width,), x, branch, gate, scale, shift, y, width, eps, block(width))
    return y


def block_attention(qkv: Tensor, angles: Tensor, lengths: Tensor, size: int, back: int, ahead: int) -> Tensor:
    windows, frames, heads, _, head = qkv.shape
    out = qkv.new_empty(windows, frames, heads * head)
    reach = (min(back, frames), min(ahead, frames))
    launch(_rotate, (windows * frames,), qkv, angles, frames, 3 * heads * head, head, block(head), warps=1)
    grid = (triton.cdiv(frames, TILE), heads, windows)
    shape = (size, heads, head, block(head), TILE)
    launch(_attend, grid, qkv, lengths, out, frames, *reach, *shape, stages=2)
    return out


def mix_grouped(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    (windows, frames, width) = x.shape
    (_, taps, group) = weight.shape
    y = torch.empty_like(x)
    grid = triton.cdiv(frames, TILE), width // group, windows
    launch(_mix_grouped, grid, x, weight, bias, y, frames, width, group, taps, block(group), TILE, stages=3)
    return y


def smooth_snake(x: Tensor, lengths: Tensor, snake: Tensor, taps: Tensor) -> Tensor:
    (rows, channels, samples) = x.shape
    x = x.contiguous()
    doubled = x.new_empty(rows, channels, 2 * samples)
    y = torch.empty_like(x)
    grid = (rows * channels, triton.cdiv(samples, SAMPLES))
    shape = (channels, samples, len(taps) // 2, SAMPLES)
    launch(_double, grid, x, lengths, taps, snake, doubled, *shape)
    launch(_halve, grid, doubled, lengths, taps, y, *shape)
    return y
