"""Causal attention over the paged cache, with the head norms, the rotation and the cache write fused in."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnitriton.kernels import operands
from omnitriton.kernels.launch import AFTER_WAIT, AT_ONCE, begin, block, launch, prefetch, shared_memory, wait
from omnitriton.kernels.operands import Heads, Layout

PAGE = tl.constexpr(operands.PAGE)
MANY_PROGRAMS = 512
MANY_WARPS = 1024
BRIEF_STEP = 512  # tokens
TILE_ROWS = 64  # query heads times tokens, in a tile of a step that has prompts


@triton.jit
def _rotated(
    starts, GAINS, which, ROPE, tokens, D: tl.constexpr, BD: tl.constexpr, EPS: tl.constexpr, LATE: tl.constexpr,
):  # fmt: skip
    """The heads at `starts` [rows, 1], normalised and rotated, in float32."""
    d = tl.arange(0, BD)[None, :]
    if D == BD:
        other = tl.multiple_of(tl.max_contiguous((d + D // 2) % D, (1, D // 2)), (1, D // 2))
    else:
        other = (d + D // 2) % D
    x = tl.load(starts + d, d < D, 0.0).to(tl.float32)
    partner = tl.load(starts + other, d < D, 0.0).to(tl.float32)
    cos = tl.load(ROPE + tokens * 2 * D + d, d < D, 0.0)
    sin = tl.load(ROPE + tokens * 2 * D + D + d, d < D, 0.0)
    if GAINS is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / D + EPS)[:, None]
        x *= scale * tl.load(GAINS + which * D + d, d < D, 0.0)
        partner *= scale * tl.load(GAINS + which * D + (d if LATE else other), d < D, 0.0)
    return x * cos + partner * sin


@triton.jit
def _new_entry(
    QKV, GAINS, ROPE, token, head, H: tl.constexpr, KV: tl.constexpr, D: tl.constexpr, BD: tl.constexpr,
    EPS: tl.constexpr, LATE: tl.constexpr,
):  # fmt: skip
    """One token's key and value for one head, [1, BD] each."""
    tokens = token + tl.zeros((1, 1), tl.int32)
    d = tl.arange(0, BD)[None, :]
    start = QKV + (tokens * (H + 2 * KV) + H + head) * D
    value = tl.load(start + KV * D + d, d < D, 0.0)
    return _rotated(start, GAINS, 1, ROPE, tokens, D, BD, EPS, LATE).to(value.dtype), value


@triton.jit
def _write(CACHE, slot, head, key, value, KV: tl.constexpr, D: tl.constexpr, BD: tl.constexpr):
    d = tl.arange(0, BD)[None, :]
    at = CACHE + (slot.to(tl.int64) * 2 * KV + head) * D + d
    tl.store(at, key, d < D)
    tl.store(at + KV * D, value, d < D)


@triton.jit
def _store(
    QKV, GAINS, ROPE, CACHE, SLOTS, H: tl.constexpr, KV: tl.constexpr, D: tl.constexpr, BD: tl.constexpr,
    EPS: tl.constexpr, LATE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    begin(PDL)
    token = tl.program_id(0)
    head = tl.program_id(1)
    slot = tl.load(SLOTS + token)
    wait(PDL)
    if slot >= 0:
        key, value = _new_entry(QKV, GAINS, ROPE, token, head, H, KV, D, BD, EPS, LATE)
        _write(CACHE, slot, head, key, value, KV, D, BD)


@triton.jit
def _attend(
    QKV, GAINS, ROPE, CACHE, SLOTS, TILES, PAGES, OUT, H: tl.constexpr, KV: tl.constexpr, D: tl.constexpr,
    BD: tl.constexpr, EPS: tl.constexpr, LATE: tl.constexpr, WINDOW: tl.constexpr, DECODE: tl.constexpr,
    FEWEST: tl.constexpr, BM: tl.constexpr, BT: tl.constexpr, PARTS: tl.constexpr, PEAKS, BESIDE: tl.constexpr,
    LENGTHS, WARPS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One tile and one KV head. It takes tiles of FEWEST tokens or more.

    With DECODE it takes those of one token, which need not be in the cache yet. With several PARTS it takes one part
    of that token's history, and PEAKS gets the logarithm of the part's weight.

    With BESIDE it runs beside the kernel before it, which lets it start only once their common input is there.
    """
    begin(PDL)
    GROUP: tl.constexpr = H // KV
    tile = TILES + tl.program_id(0) * 4
    head = tl.program_id(1)
    first = tl.load(tile)
    count = tl.load(tile + 1)
    index = tl.load(tile + 2)
    table = PAGES + tl.load(tile + 3)
    mine = count == 1 if DECODE else count >= FEWEST
    low = 0 if WINDOW is None else tl.maximum(index - WINDOW + 1, 0)
    high = index if DECODE else index + count
    if LENGTHS is not None:
        high = tl.load(LENGTHS + tl.program_id(0))
    part = 0 if PARTS == 1 else tl.program_id(2)
    if PARTS > 1:
        length = tl.cdiv(high - low, PARTS * PAGE) * PAGE
        low += part * length
        high = tl.minimum(high, low + length)
    if DECODE and PARTS == 1 and PDL > 0 and WINDOW is None and BT > 32:
        page = tl.arange(0, 32 * WARPS)  # each head asks for its share of each page
        wanted = (page * PAGE < high) & mine
        share = tl.load(table + page, wanted, 0).to(tl.int64) * KV + head
        prefetch(CACHE + share * (PAGE * 2 * D), tl.where(wanted, PAGE * 4 * D, 0))
    if not BESIDE:
        wait(PDL)
    if mine:
        lanes = tl.arange(0, BM)[:, None]
        d = tl.arange(0, BD)[None, :]
        within = tl.minimum(lanes // GROUP, count - 1)
        tokens = first + within
        heads = head * GROUP + lanes % GROUP
        q = _rotated(QKV + (tokens * (H + 2 * KV) + heads) * D, GAINS, 0, ROPE, tokens, D, BD, EPS, LATE)
        q = q.to(QKV.dtype.element_ty)
        if DECODE:
            key, value = _new_entry(QKV, GAINS, ROPE, first, head, H, KV, D, BD, EPS, LATE)
            peak = tl.sum(q.to(tl.float32) * key.to(tl.float32), 1) * D**-0.5
            total = tl.full((BM,), 1.0, tl.float32)
            acc = tl.zeros((BM, BD), tl.float32) + value
            if PARTS > 1:  # the new token belongs to the first part; in the others it weighs nothing
                peak = tl.where(part == 0, peak, -1e30)
        else:
            peak = tl.full((BM,), -1e30, tl.float32)
            total = tl.zeros((BM,), tl.float32)
            acc = tl.zeros((BM, BD), tl.float32)
        for start in range(low, high, BT):
            t = start + tl.arange(0, BT)
            slots = tl.load(table + t // PAGE, t < high, 0).to(tl.int64) * PAGE + t % PAGE
            at = CACHE + (slots[:, None] * 2 * KV + head) * D + d
            live = (t[:, None] < high) & (d < D)
            keys = tl.load(at, live, 0.0)
            values = tl.load(at + KV * D, live, 0.0)
            visible = t[None, :] < high
            if LENGTHS is None:
                visible = visible & (t[None, :] <= index + within)
            if WINDOW is not None:
                visible &= t[None, :] > index + within - WINDOW
            scores = tl.where(visible, tl.dot(q, tl.trans(keys), input_precision="ieee") * D**-0.5, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights = tl.exp(scores - higher[:, None])
            decay = tl.exp(peak - higher)
            acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], input_precision="ieee")
            peak = higher
            total = total * decay + tl.sum(weights, 1)
        results = (tokens * H + heads) * PARTS + part
        tl.store(OUT + results * D + d, acc / total[:, None], (lanes < count * GROUP) & (d < D))
        if PARTS > 1:
            tl.store(PEAKS + results, (peak + tl.log(total))[:, None], lanes < GROUP)
        if DECODE and part == 0:
            _write(CACHE, tl.load(SLOTS + first), head, key, value, KV, D, BD)
    if BESIDE and tl.program_id(0) == 0:  # the next kernel waits for this one alone
        wait(PDL)


@triton.jit
def _join(MIXES, PEAKS, OUT, D: tl.constexpr, BD: tl.constexpr, PARTS: tl.constexpr, PDL: tl.constexpr):
    """One query head's result, from those of its history's parts."""
    begin(PDL)
    parts = tl.program_id(0) * PARTS + tl.arange(0, PARTS)
    d = tl.arange(0, BD)
    wait(PDL)
    peaks = tl.load(PEAKS + parts)
    mixes = tl.load(MIXES + parts[:, None] * D + d[None, :], d[None, :] < D)
    weights = tl.exp(peaks - tl.max(peaks))
    tl.store(OUT + tl.program_id(0) * D + d, tl.sum(mixes * weights[:, None], 0) / tl.sum(weights), d < D)


@triton.jit
def _attend_one_page(
    QKV, GAINS, ROPE, CACHE, TILES, PAGES, OUT, H: tl.constexpr, KV: tl.constexpr, D: tl.constexpr, BD: tl.constexpr,
    EPS: tl.constexpr, LATE: tl.constexpr, QUERIES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Decoding when each history fits one page: QUERIES heads that share their keys, and no tensor cores."""
    begin(PDL)
    tile = TILES + tl.program_id(0) * 4
    head = tl.program_id(1) * QUERIES
    t = tl.arange(0, PAGE)[:, None]
    d = tl.arange(0, BD)
    token = tl.load(tile)
    index = tl.load(tile + 2)
    slot = tl.load(PAGES + tl.load(tile + 3)) * PAGE
    at = CACHE + ((slot + t) * 2 * KV + head // (H // KV)) * D + d[None, :]
    cached = (t < index) & (d[None, :] < D)
    wait(PDL)
    keys = tl.load(at, cached, 0.0)
    values = tl.load(at + KV * D, cached, 0.0)
    tokens = token + tl.zeros((1, 1), tl.int32)
    key, value = _new_entry(QKV, GAINS, ROPE, token, head // (H // KV), H, KV, D, BD, EPS, LATE)
    for query in tl.static_range(QUERIES):
        q = _rotated(QKV + (tokens * (H + 2 * KV) + head + query) * D, GAINS, 0, ROPE, tokens, D, BD, EPS, LATE)
        scores = tl.where(t <= index, tl.sum(q * tl.where(t == index, key, keys), 1)[:, None] * D**-0.5, -1e30)
        weights = tl.exp(scores - tl.max(scores, 0)[None, :])
        mixed = tl.sum(weights * tl.where(t == index, value, values), 0) / tl.sum(weights, 0)
        tl.store(OUT + (token * H + head + query) * D + d, mixed, d < D)
    if head % (H // KV) == 0:
        _write(CACHE, slot + index, head // (H // KV), key, value, KV, D, BD)


@triton.jit
def _attend_short(
    QKV, GAINS, ROPE, OUT, H: tl.constexpr, KV: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, EPS: tl.constexpr,
    LATE: tl.constexpr, LENGTH: tl.constexpr, BL: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One sequence and one query head, with no cache. Rows past the end repeat the last."""
    begin(PDL)
    head = tl.program_id(1)
    lanes = tl.arange(0, BL)
    d = tl.arange(0, BD)[None, :]
    positions = tl.minimum(lanes, LENGTH - 1)[:, None]
    tokens = tl.program_id(0) * LENGTH + positions
    row = QKV + tokens * ((H + 2 * KV) * D)
    own_key = row + (H + head // (H // KV)) * D
    wait(PDL)
    values = tl.load(own_key + KV * D + d, d < D, 0.0)
    q = _rotated(row + head * D, GAINS, 0, ROPE, positions, D, BD, EPS, LATE).to(values.dtype)
    keys = _rotated(own_key, GAINS, 1, ROPE, positions, D, BD, EPS, LATE).to(values.dtype)
    scores = tl.where(lanes[None, :] < LENGTH, tl.dot(q, tl.trans(keys), input_precision="ieee") * D**-0.5, -1e30)
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    mixed = tl.dot(weights.to(values.dtype), values, input_precision="ieee") / tl.sum(weights, 1)[:, None]
    tl.store(OUT + (tokens * H + head) * D + d, mixed, (lanes[:, None] < LENGTH) & (d < D))


def short_attention(qkv: Tensor, heads: Heads, rope: Tensor) -> Tensor:
    length = len(rope)
    shape = heads.count, heads.kv_count, heads.width, block(heads.width), heads.eps, heads.gains_last
    out = qkv.new_empty(len(qkv), heads.count * heads.width)
    launch(_attend_short, (len(qkv) // length, heads.count), qkv, heads.gains, rope, out, *shape, length, block(length))
    return out


def tile_tokens(heads: Heads) -> int:
    return max(2, TILE_ROWS // (heads.count // heads.kv_count))


def history_parts(heads: Heads, sequences: int) -> int:
    """How many programs should share one long history, so that a few sequences still fill the GPU."""
    return max(1, min(32, 256 // triton.next_power_of_2(sequences * heads.kv_count)))


def plan(programs: int, decode: bool, one_page: bool, wide: bool, brief: bool) -> tuple[int, int, int]:
    """Positions read at a time, warps and stages. The fewer the programs, the more each must have in flight.

    With `wide`, many query heads share a key, so a step with prompts has few programs too. With `brief`, it has
    few tokens and large heads, whose tile does not fit the registers of four warps.
    """
    if one_page:
        return 16, 2, 1
    if not decode:
        return 128 if wide else 64, 8 if brief else 4, 2
    return (128, 8, 1) if programs <= 128 else (64, 4, 2) if programs <= 256 else (32, 1, 2)


def attention(qkv: Tensor, heads: Heads, rope: Tensor, cache: Tensor, layout: Layout) -> Tensor:
    shape = heads.count, heads.kv_count, heads.width, block(heads.width), heads.eps, heads.gains_last
    decode = layout.tile_tokens == 1
    tiles = len(layout.tiles)
    if not decode:
        launch(_store, (len(qkv), heads.kv_count), qkv, heads.gains, rope, cache, layout.slots, *shape, warps=1)
    out = qkv.new_empty(len(qkv), heads.count * heads.width)
    if decode and layout.one_page:
        tensors = qkv, heads.gains, rope, cache, layout.tiles, layout.pages, out
        queries = heads.count // heads.kv_count if tiles * heads.count > MANY_WARPS else 1
        launch(_attend_one_page, (tiles, heads.count // queries), *tensors, *shape, queries, warps=1)
        return out
    # In a large step that has prompts, most tiles are single tokens, for which the prompts' kernel is too wide.
    apart = not decode and not layout.one_page and layout.lengths is None and tiles * heads.kv_count > MANY_PROGRAMS
    parts = layout.parts
    mixes = out
    peaks = None
    if parts > 1:
        mixes = qkv.new_empty(len(qkv) * heads.count, parts, heads.width, dtype=torch.float32)
        peaks = mixes.new_empty(mixes.shape[:2])
    wide = heads.count >= 8 * heads.kv_count and shared_memory(qkv.device) > 200_000
    brief = len(qkv) <= BRIEF_STEP and heads.width >= 128
    breadth = max(1, block(heads.width) // 128)  # wider heads read fewer positions at a time, in the same memory
    for single in (False, True) if apart else (decode,):
        span, warps, stages = plan(tiles * heads.kv_count * parts, single, layout.one_page, wide, brief)
        rows = block((1 if single else layout.tile_tokens) * heads.count // heads.kv_count)
        launch(
            _attend, (tiles, heads.kv_count, parts), qkv, heads.gains, rope, cache, layout.slots, layout.tiles,
            layout.pages, mixes, *shape, heads.window, single, 1 + (apart and not single), rows,
            max(16, span * 2 // qkv.element_size() // breadth), parts, peaks, apart and single, layout.lengths,
            warps=max(warps, breadth), stages=stages, pdl=AFTER_WAIT if apart and not single else AT_ONCE,
        )  # fmt: skip
    if parts > 1:
        launch(_join, (len(mixes),), mixes, peaks, out, heads.width, block(heads.width), parts)
    return out
