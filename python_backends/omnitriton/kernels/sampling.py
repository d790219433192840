"""Sampling with each row's own settings, in one kernel and with no sort."""

import triton
import triton.language as tl
from torch import Tensor

from omnitriton.kernels.launch import AFTER_WAIT, begin, block, launch, wait

INF = tl.constexpr(float("inf"))


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def _noise(ids, key):
    """Gumbel noise, which depends on `key` and a token's id alone."""
    return -tl.log(-tl.log(((_mix(_mix(ids.to(tl.uint32)) ^ key) >> 9).to(tl.float32) + 0.5) / 8388608.0))


@triton.jit
def _above(SCORES, held, floor, peak, V: tl.constexpr, BV: tl.constexpr, MASS: tl.constexpr):
    """How many scores are above `floor`, or with MASS the sum of their odds. A small vocabulary is all in `held`."""
    total = tl.zeros((BV,), tl.float32)
    for start in range(0, V, BV):
        ids = start + tl.arange(0, BV)
        scores = held if V <= BV else tl.load(SCORES + ids, ids < V, -INF)
        total += tl.where(scores > floor, tl.exp(scores - peak) if MASS else 1.0, 0.0)
    return tl.sum(total)


@triton.jit
def _race(SCORES, held, noise, floor, key, noisy, V: tl.constexpr, BV: tl.constexpr):
    """The Gumbel-max draw among the scores above `floor`."""
    if V <= BV:
        best, winners = tl.where(held > floor, held + noise, -INF), tl.arange(0, BV)
    else:
        best, winners = tl.full((BV,), -INF, tl.float32), tl.zeros((BV,), tl.int32)
        for start in range(0, V, BV):
            ids = start + tl.arange(0, BV)
            scores = tl.load(SCORES + ids, ids < V, -INF)
            runners = scores
            if noisy:
                runners += _noise(ids, key)
            ahead = (scores > floor) & (runners > best)
            best, winners = tl.where(ahead, runners, best), tl.where(ahead, ids, winners)
    return tl.minimum(tl.min(tl.where(best == tl.max(best), winners, V)), V - 1)


@triton.jit(do_not_specialize=["group", "draw_stride", "out_stride"], do_not_specialize_on_alignment=["DRAWS", "OUT"])
def _sample(
    LOGITS, DRAWS, SEEN, BANS, OUT, group, draw_stride, out_stride, V: tl.constexpr, BV: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    begin(PDL)
    row = tl.program_id(0)
    draw, SCORES = DRAWS + row * draw_stride, LOGITS + row * V  # the columns of `draw` are `operands.Draw`
    seen, ban, top_k = SEEN + tl.load(draw) * V, tl.load(draw + 3), tl.load(draw + 4)
    key = _mix(_mix(tl.load(draw + 1).to(tl.uint32)) + (tl.load(draw + 2) * 64 + group).to(tl.uint32))
    temperature, top_p = tl.load(draw + 5).to(tl.float32, bitcast=True), tl.load(draw + 6).to(tl.float32, bitcast=True)
    penalty, noisy = tl.load(draw + 7).to(tl.float32, bitcast=True), temperature > 0
    noise = 0.0
    if V <= BV:
        noise = tl.where(noisy, _noise(tl.arange(0, BV), key), 0.0)
        if tl.min(noise) < INF:  # always: the branch keeps the compiler from moving the noise to after the wait
            wait(PDL)
    else:
        wait(PDL)

    highest, lowest = tl.full((BV,), -INF, tl.float32), tl.full((BV,), INF, tl.float32)
    for start in range(0, V, BV):
        ids = start + tl.arange(0, BV)
        scores = tl.load(SCORES + ids, ids < V, -INF)
        repeated = tl.load(seen + ids, ids < V, 0) != 0
        scores = tl.where(repeated, tl.where(scores > 0, scores / penalty, scores * penalty), scores)
        scores /= tl.where(noisy, temperature, 1.0)
        if BANS is not None:
            scores = tl.where(tl.load(BANS + ids, ids < V, 0) >= ban, -INF, scores)
        tl.store(SCORES + ids, scores, ids < V)
        highest, lowest = tl.maximum(highest, scores), tl.minimum(lowest, tl.where(scores > -INF, scores, INF))
    peak, floor = tl.max(highest), tl.min(lowest) - 1.0
    held = highest if V <= BV else 0.0
    tl.debug_barrier()

    # Top-k: bisect until exactly k scores are above the floor. Ties at the edge use up the rounds, and are all kept.
    ceiling, rounds = peak, tl.where(noisy & (top_k > 0) & (top_k < V), 32, 0)
    while rounds > 0:
        middle = (floor + ceiling) / 2
        count = _above(SCORES, held, middle, peak, V, BV, False)
        floor, ceiling = tl.where(count >= top_k, middle, floor), tl.where(count >= top_k, ceiling, middle)
        rounds = tl.where(count == top_k, 0, rounds - 1)

    # Top-p: a winner outside the nucleus rules out itself and all below it, and the race is run again.
    token = _race(SCORES, held, noise, floor, key, noisy, V, BV)
    if noisy & (top_p < 1):
        nucleus, rounds = top_p * _above(SCORES, held, floor, peak, V, BV, True), tl.full((), 256, tl.int32)
        while rounds > 0:
            floor = tl.load(SCORES + token)
            likelier = _above(SCORES, held, floor, peak, V, BV, True)
            rounds = tl.where((likelier > 0) & (likelier >= nucleus), rounds - 1, 0)
            if rounds > 0:
                token = _race(SCORES, held, noise, floor, key, noisy, V, BV)
    tl.store(OUT + row * out_stride, token)
    tl.store(seen + token, 1)


def sample(logits: Tensor, draws: Tensor, seen: Tensor, bans: Tensor | None, out: Tensor, group: int = 0) -> None:
    """Overwrites `logits`."""
    rows, vocabulary = logits.shape
    launch(
        _sample, (rows,), logits, draws, seen, bans, out, group, draws.stride(0), out.stride(0), vocabulary,
        block(vocabulary, 8192), warps=8 if vocabulary <= 4096 else 16, pdl=AFTER_WAIT,
    )  # fmt: skip
