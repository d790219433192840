"""Sampling with each row's own settings, in one kernel and with no sort."""

import torch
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
def _above(SCORES, held, floor, peak, power, V: tl.constexpr, BV: tl.constexpr, MASS: tl.constexpr):
    """How many scores are above `floor`, or with MASS the sum of their odds to a `power`.

    A small vocabulary is all in `held`.
    """
    total = tl.zeros((BV,), tl.float32)
    for start in range(0, V, BV):
        ids = start + tl.arange(0, BV)
        scores = held if V <= BV else tl.load(SCORES + ids, ids < V, -INF)
        total += tl.where(scores > floor, tl.exp((scores - peak) * power) if MASS else 1.0, 0.0)
    return tl.sum(total)


@triton.jit
def _gumbel_max(SCORES, held, noise, floor, key, noisy, V: tl.constexpr, BV: tl.constexpr):
    """The Gumbel-max sample among the scores above `floor`."""
    if V <= BV:
        best = tl.where(held > floor, held + noise, -INF)
        winners = tl.arange(0, BV)
    else:
        best = tl.full((BV,), -INF, tl.float32)
        winners = tl.zeros((BV,), tl.int32)
        for start in range(0, V, BV):
            ids = start + tl.arange(0, BV)
            scores = tl.load(SCORES + ids, ids < V, -INF)
            runners = scores
            if noisy:
                runners += _noise(ids, key)
            ahead = (scores > floor) & (runners > best)
            best = tl.where(ahead, runners, best)
            winners = tl.where(ahead, ids, winners)
    return tl.minimum(tl.min(tl.where(best == tl.max(best), winners, V)), V - 1)


@triton.jit(
    do_not_specialize=["group", "sampler_stride", "out_stride"], do_not_specialize_on_alignment=["SAMPLERS", "OUT"]
)
def _sample(
    LOGITS, SAMPLERS, SEEN, BANS, OUT, group, sampler_stride, out_stride, V: tl.constexpr, BV: tl.constexpr,
    NUCLEUS_FIRST: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    begin(PDL)
    row = tl.program_id(0)
    sampler = SAMPLERS + row * sampler_stride  # its columns are `operands.SamplerColumn`
    SCORES = LOGITS + row * V
    seen = SEEN + tl.load(sampler) * V
    ban = tl.load(sampler + 3)
    top_k = tl.load(sampler + 4)
    key = _mix(_mix(tl.load(sampler + 1).to(tl.uint32)) + (tl.load(sampler + 2) * 64 + group).to(tl.uint32))
    temperature = tl.load(sampler + 5).to(tl.float32, bitcast=True)
    top_p = tl.load(sampler + 6).to(tl.float32, bitcast=True)
    penalty = tl.load(sampler + 7).to(tl.float32, bitcast=True)
    noisy = temperature > 0
    noise = 0.0
    if V <= BV:
        noise = tl.where(noisy, _noise(tl.arange(0, BV), key), 0.0)
        if tl.min(noise) < INF:  # always: the branch keeps the compiler from moving the noise to after the wait
            wait(PDL)
    else:
        wait(PDL)

    highest = tl.full((BV,), -INF, tl.float32)
    lowest = tl.full((BV,), INF, tl.float32)
    for start in range(0, V, BV):
        ids = start + tl.arange(0, BV)
        scores = tl.load(SCORES + ids, ids < V, -INF)
        repeated = tl.load(seen + ids, ids < V, 0) != 0
        scores = tl.where(repeated, tl.where(scores > 0, scores / penalty, scores * penalty), scores)
        scores /= tl.where(noisy, temperature, 1.0)
        if BANS is not None:
            scores = tl.where(tl.load(BANS + ids, ids < V, 0) >= ban, -INF, scores)
        tl.store(SCORES + ids, scores, ids < V)
        highest = tl.maximum(highest, scores)
        lowest = tl.minimum(lowest, tl.where(scores > -INF, scores, INF))
    peak = tl.max(highest)
    floor = tl.min(lowest) - 1.0
    held = highest if V <= BV else 0.0
    tl.debug_barrier()

    # Top-k: bisect until exactly k scores are above the floor. Ties at the edge use up the rounds, and are all kept.
    ceiling = peak
    rounds = tl.where(noisy & (top_k > 0) & (top_k < V), 32, 0)
    while rounds > 0:
        middle = (floor + ceiling) / 2
        count = _above(SCORES, held, middle, peak, 1.0, V, BV, False)
        floor = tl.where(count >= top_k, middle, floor)
        ceiling = tl.where(count >= top_k, ceiling, middle)
        rounds = tl.where(count == top_k, 0, rounds - 1)

    # Top-p: a winner outside the nucleus rules out itself and all below it, and the race is run again.
    token = _gumbel_max(SCORES, held, noise, floor, key, noisy, V, BV)
    if noisy & (top_p < 1):
        power = temperature if NUCLEUS_FIRST else 1.0
        nucleus = top_p * _above(SCORES, held, -INF if NUCLEUS_FIRST else floor, peak, power, V, BV, True)
        rounds = tl.full((), 256, tl.int32)
        while rounds > 0:
            floor = tl.load(SCORES + token)
            likelier = _above(SCORES, held, floor, peak, power, V, BV, True)
            mass = likelier + tl.exp((floor - peak) * power) if NUCLEUS_FIRST else likelier
            rounds = tl.where((likelier > 0) & (mass >= nucleus), rounds - 1, 0)
            if rounds > 0:
                token = _gumbel_max(SCORES, held, noise, floor, key, noisy, V, BV)
    tl.store(OUT + row * out_stride, token)
    tl.store(seen + token, 1)


def sample(
    logits: Tensor,
    sampler_rows: Tensor,
    seen: Tensor,
    bans: Tensor | None,
    out: Tensor,
    group: int = 0,
    nucleus_first: bool = False,
) -> None:
    """Overwrites `logits`."""
    rows, vocabulary = logits.shape
    launch(
        _sample, (rows,), logits, sampler_rows, seen, bans, out, group, sampler_rows.stride(0), out.stride(0),
        vocabulary, block(vocabulary, 8192), nucleus_first, warps=8 if vocabulary <= 4096 else 16, pdl=AFTER_WAIT,
    )  # fmt: skip


@triton.jit
def _uniform(key, indices):
    return ((_mix(key ^ (indices.to(tl.uint32) * 0x9E3779B1)) >> 9).to(tl.float32) + 0.5) / 8388608.0


@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=["SAMPLERS"])
def _normal_noise(SAMPLERS, OUT, stride, COUNT: tl.constexpr, BC: tl.constexpr, PDL: tl.constexpr):
    begin(PDL)
    sampler = SAMPLERS + tl.program_id(0) * stride
    indices = tl.arange(0, BC)
    wait(PDL)
    key = _mix(tl.load(sampler + 1).to(tl.uint32) + tl.load(sampler + 2).to(tl.uint32) * 0x9E3779B1)
    radius = tl.sqrt(-2 * tl.log(_uniform(key, indices))) * tl.load(sampler + 5).to(tl.float32, bitcast=True)
    noise = radius * tl.cos(6.283185307179586 * _uniform(key, COUNT + indices))
    tl.store(OUT + tl.program_id(0) * COUNT + indices, noise, indices < COUNT)


def normal_noise(sampler_rows: Tensor, count: int) -> Tensor:
    out = sampler_rows.new_empty(len(sampler_rows), count, dtype=torch.float32)
    launch(_normal_noise, (len(out),), sampler_rows, out, sampler_rows.stride(0), count, block(count))
    return out


@triton.jit
def _mask_logits(LOGITS, MASKS, MASK_OF, V: tl.constexpr, WORDS: tl.constexpr, BV: tl.constexpr, PDL: tl.constexpr):
    begin(PDL)
    row = tl.program_id(0)
    ids = tl.program_id(1) * BV + tl.arange(0, BV)
    wait(PDL)
    which = tl.load(MASK_OF + row)
    masked = (ids < V) & (which >= 0)
    words = tl.load(MASKS + which * WORDS + (ids >> 5), masked, -1)
    banned = ((words >> (ids & 31)) & 1) == 0
    tl.store(LOGITS + row * V + ids, tl.full((BV,), -INF, tl.float32), masked & banned)


def mask_logits(logits: Tensor, masks: Tensor, mask_of: Tensor) -> None:
    rows, vocabulary = logits.shape
    width = block(vocabulary, 4096)
    grid = rows, triton.cdiv(vocabulary, width)
    launch(_mask_logits, grid, logits, masks, mask_of, vocabulary, masks.shape[1], width, pdl=AFTER_WAIT)
