"""A mixture of experts with no trip to the host, so that it runs inside a CUDA graph.

A *pair* is one token and one of its experts. A token or two read their experts' weights pair by pair. More are
grouped by expert, so that each expert's weights are read once.
"""

import triton
import triton.language as tl
from torch import Tensor

from omnitriton.kernels.dequantise import dot_words, load_quantised, load_words, operands
from omnitriton.kernels.launch import AFTER_WAIT, begin, block, depth, launch, load_columns, shared_memory, swiglu, wait
from omnitriton.kernels.operands import Experts, QuantisedMatrix

FEW_TOKENS = 2
WIDEST_TOKEN = 1 << 13  # inner values of all a token's experts, beyond which they do not fit a program's registers


@triton.jit
def _within_best_groups(biased, E: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr):
    groups = tl.reshape(biased, (GROUPS, E // GROUPS))
    best, at = tl.max(groups, 1, return_indices=True)
    others = tl.where(tl.arange(0, E // GROUPS)[None, :] == at[:, None], -float("inf"), groups)
    worth = best + tl.max(others, 1)
    g = tl.arange(0, GROUPS)
    ahead = (worth[None, :] > worth[:, None]) | ((worth[None, :] == worth[:, None]) & (g[None, :] < g[:, None]))
    kept = tl.sum(ahead.to(tl.int32), 1) < KEPT
    return tl.reshape(tl.where(kept[:, None], groups, -float("inf")), (E,))


@triton.jit(do_not_specialize=["T"])
def _route(
    X, LOGITS, SLOTS, CHOSEN, WEIGHTS, SCALES, COUNTS, MEMBERS, T, K: tl.constexpr, BK: tl.constexpr,
    EPS: tl.constexpr, E: tl.constexpr, BE: tl.constexpr, TOP: tl.constexpr, SHARED: tl.constexpr, BP: tl.constexpr,
    RENORMALISE: tl.constexpr, FIRST: tl.constexpr, HERE: tl.constexpr, ROW: tl.constexpr, ROUTERS, BIASES,
    GROUPS: tl.constexpr, KEPT: tl.constexpr, SCALE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Picks one token's experts, and works out its norm's scale. With MEMBERS, it joins those experts' lists.

    Of the E routed experts, HERE are on this rank, from FIRST on. The others get a weight of zero.
    With BIASES, the routing is a `GroupedRouting`.
    """
    begin(PDL)
    token = tl.program_id(0)
    e = tl.arange(0, BE)
    p = tl.arange(0, BP)
    k = tl.arange(0, BK)
    live = tl.load(SLOTS + token) >= 0
    row = LOGITS + token * ROW
    own = e
    if ROUTERS is not None:
        own += tl.load(ROUTERS + token) * E
    wait(PDL)
    logits = tl.load(row + own, e < E, -float("inf"))
    x = tl.load(X + token * K + k, k < K, 0.0).to(tl.float32)
    if BIASES is None:
        odds = tl.where(e < E, tl.exp(logits - tl.max(logits)), -1.0)
        total = tl.sum(tl.maximum(odds, 0.0))
    else:
        scores = tl.sigmoid(logits)
        odds = _within_best_groups(scores + tl.load(BIASES + own), E, GROUPS, KEPT)
        total = 1.0
    chosen = E + p - TOP
    weights = tl.zeros((BP,), tl.float32)
    for place in tl.static_range(TOP):
        best, expert = tl.max(odds, 0, return_indices=True)
        if BIASES is not None:
            best = tl.sum(tl.where(e == expert, scores, 0.0))
        chosen = tl.where(p == place, tl.minimum(expert, E - 1), chosen)
        weights = tl.where(p == place, best, weights)
        odds = tl.where(e == expert, -float("inf"), odds)
    weights /= (tl.sum(weights) + 1e-20 if RENORMALISE else total) / SCALE
    if SHARED > 0:
        weights = tl.where(p < TOP, weights, tl.sigmoid(tl.load(row + ROW - 1)))
    pairs = token * (TOP + SHARED) + p
    real = p < TOP + SHARED
    if HERE < E:
        held = (p >= TOP) | ((chosen >= FIRST) & (chosen < FIRST + HERE))
        chosen = tl.where(held, chosen - tl.where(p < TOP, FIRST, E - HERE), 0)
        weights = tl.where(held, weights, 0.0)
        live = live & (weights != 0)
    tl.store(CHOSEN + pairs, chosen, real)
    tl.store(WEIGHTS + pairs, weights, real)
    tl.store(SCALES + token, tl.rsqrt(tl.sum(x * x) / K + EPS))
    if MEMBERS is not None:  # the order in a list varies from run to run, and no result depends on it
        places = tl.atomic_add(COUNTS + chosen, 1, real & live, sem="relaxed")
        tl.store(MEMBERS + chosen * T + places, pairs, real & live & (places < T))


@triton.jit
def _up_by_pair(
    X, W, SCALES, ZEROS, ENCODING: tl.constexpr, GROUP: tl.constexpr, GAIN, CHOSEN, NORMS, INNER, P: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    begin(PDL)
    tile = tl.program_id(0)
    pair = tl.program_id(1)
    k = tl.arange(0, BK)[None, :]
    rows = tl.minimum(tile * BN + tl.arange(0, BN), N - 1)
    halves = tile * (BN // 2) + tl.arange(0, BN // 2)[None, :]
    wait(PDL)
    expert = tl.load(CHOSEN + pair).to(tl.int64)
    if ENCODING is None:
        w = load_columns(W + expert * (N * K) + rows[:, None] * K + k, k, K, K == BK)
    else:
        words, scales, zeros = load_words(W, SCALES, ZEROS, ENCODING, GROUP, expert * N + rows[:, None, None], 0, K, BK)
    x = load_columns(X + pair // P * K + k, k, K, K == BK).to(tl.float32)
    if GAIN is not None:
        x *= load_columns(GAIN + k, k, K, K == BK)
    sums = tl.sum(w.to(tl.float32) * x, 1) if ENCODING is None else dot_words(words, scales, zeros, x, ENCODING, 1, BK)
    acc = sums[None, :] * tl.load(NORMS + pair // P)
    tl.store(INNER + pair * (N // 2) + halves, swiglu(acc, 1, BN), halves < N // 2)


@triton.jit
def _down_by_token(
    INNER, W, SCALES, ZEROS, ENCODING: tl.constexpr, GROUP: tl.constexpr, CHOSEN, WEIGHTS, X, P: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, BP: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """BN outputs of one token, summed over all its experts and added to X."""
    begin(PDL)
    token = tl.program_id(1)
    n = tl.program_id(0) * BN + tl.arange(0, BN)
    p = tl.arange(0, BP)[None, :, None]
    k = tl.arange(0, BK)[None, None, :]
    live = (p < P) & (k < K)
    wait(PDL)
    experts = tl.load(CHOSEN + token * P + p, p < P, 0).to(tl.int64)
    rows = experts * N + tl.minimum(n, N - 1)[:, None, None]
    if ENCODING is None:
        w = tl.load(W + rows * K + k, live, 0.0)
    else:
        words, scales, zeros = load_words(W, SCALES, ZEROS, ENCODING, GROUP, rows, 0, K, BK)
    inner = tl.load(INNER + (token * P + p) * K + k, live, 0.0) * tl.load(WEIGHTS + token * P + p, p < P, 0.0)
    residual = tl.load(X + token * N + n, n < N, 0.0)
    if ENCODING is None:
        sums = tl.sum(tl.sum(w.to(tl.float32) * inner, 2), 1)
    else:
        sums = dot_words(words, scales, zeros, inner, ENCODING, BP, BK)
    tl.store(X + token * N + n, residual + sums, n < N)


@triton.jit(do_not_specialize=["T"])
def _by_expert(
    X, W, SCALES, ZEROS, ENCODING: tl.constexpr, GROUP: tl.constexpr, FACTORS, COUNTS, MEMBERS, Y, T, P: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, UP: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """BN outputs of one expert for all its pairs. X has a row for each token if UP, else for each pair."""
    begin(PDL)
    tile = tl.program_id(0)
    expert = tl.num_programs(1) - 1 - tl.program_id(1)  # the shared ones have most to do
    n = tile * BN + tl.arange(0, BN)
    k = tl.arange(0, BK)[None, :]
    ws = W + expert.to(tl.int64) * (N * K) + tl.minimum(n, N - 1)[:, None] * K + k
    rows = expert.to(tl.int64) * N + tl.minimum(n, N - 1)
    wait(PDL)
    count = tl.minimum(tl.load(COUNTS + expert), T)
    for start in range(0, count, BM):
        m = start + tl.arange(0, BM)
        pairs = tl.load(MEMBERS + expert * T + tl.minimum(m, count - 1))
        source = pairs // P if UP else pairs
        xs = X + source[:, None] * K + k
        acc = tl.zeros((BN, BM), tl.float32)
        for at in range(0, K, BK):
            x = load_columns(xs + at, k + at, K, K % BK == 0)
            if ENCODING is None:
                w = load_columns(ws + at, k + at, K, K % BK == 0)
            else:
                w = load_quantised(W, SCALES, ZEROS, ENCODING, GROUP, rows, at, K, BN, BK).to(x.dtype)
            acc = tl.dot(w, tl.trans(x), acc, input_precision="ieee")
        out = tl.trans(acc) * tl.load(FACTORS + source)[:, None]
        live = m[:, None] < count
        if UP:
            halves = tile * (BN // 2) + tl.arange(0, BN // 2)[None, :]
            tl.store(Y + pairs[:, None] * (N // 2) + halves, swiglu(out, BM, BN), live & (halves < N // 2))
        else:
            tl.store(Y + pairs[:, None] * N + n[None, :], out, live & (n[None, :] < N))


@triton.jit
def _combine(
    PARTS, SLOTS, COUNTS, WEIGHTS, X, P: tl.constexpr, N: tl.constexpr, E: tl.constexpr, BP: tl.constexpr,
    BE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    begin(PDL)
    token = tl.program_id(0)
    n = tl.program_id(1) * 512 + tl.arange(0, 512)
    p = tl.arange(0, BP)[:, None]
    live = tl.load(SLOTS + token) >= 0
    wait(PDL)
    if WEIGHTS is not None:  # another rank's experts wrote nothing
        live = live & (tl.load(WEIGHTS + token * P + p, p < P, 0.0) != 0)
    parts = tl.load(PARTS + (token * P + p) * N + n[None, :], (p < P) & (n[None, :] < N) & live, 0.0)
    tl.store(X + token * N + n, tl.load(X + token * N + n, n < N, 0.0) + tl.sum(parts.to(tl.float32), 0), n < N)
    if token + tl.program_id(1) == 0:
        tl.store(COUNTS + tl.arange(0, BE), 0, tl.arange(0, BE) < E)


def plan(rows_per_expert: float, shared_bytes: int, quantised: bool = False) -> tuple[int, int, int, int, int]:
    """BM, BN, BK, warps and stages of a grouped product."""
    if rows_per_expert <= 8:
        return 16, 64, 128, 4, 4
    if rows_per_expert > 48 and quantised:  # widening a block of weights costs the same for any number of rows
        return 128, 128, 64, 8, 3
    if rows_per_expert > 48 and shared_bytes > 200_000:
        return 128, 256, 64, 8, 3
    return (32, 64, 128, 4, 3) if rows_per_expert <= 24 else (64, 128, 64, 4, 3)


def experts(x: Tensor, logits: Tensor, layer: Experts, slots: Tensor, into: Tensor, routers: Tensor | None) -> Tensor:
    """Adds the experts' output to `into`. `logits` are the router's."""
    tokens = len(x)
    (total, width, inner) = layer.down.shape
    each = layer.top_k + layer.shared
    routed = layer.routed
    span = triton.next_power_of_2(each)
    few = tokens <= FEW_TOKENS and span * block(inner) <= WIDEST_TOKEN
    chosen = slots.new_empty(tokens, each)
    members = None if few else slots.new_empty(total, tokens)
    weights = logits.new_empty(tokens, each)
    scales = logits.new_empty(tokens)
    hidden = x.new_empty(tokens * each, inner)
    quantised = isinstance(layer.up, QuantisedMatrix)
    gain = layer.up.gain if isinstance(layer.up, QuantisedMatrix) else None
    by = layer.grouped
    grouping = (routers, by.biases, by.groups, by.kept_groups, by.scale) if by else (None, None, 1, 1, 1.0)
    launch(
        _route, (tokens,), x, logits, slots, chosen, weights, scales, layer.counts, members, tokens, width,
        block(width), layer.router.eps, routed, block(routed), layer.top_k, layer.shared, span, layer.renormalise,
        layer.first, total - layer.shared, logits.shape[1], *grouping, warps=1,
    )  # fmt: skip
    if few:
        bn = warps = 8 if quantised else 4
        launch(
            _up_by_pair, (triton.cdiv(2 * inner, bn), tokens * each), x, *operands(layer.up), gain, chosen, scales,
            hidden, each, 2 * inner, width, bn, block(width), warps=warps,
        )  # fmt: skip
        launch(
            _down_by_token, (triton.cdiv(width, 2), tokens), hidden, *operands(layer.down), chosen, weights, into, each,
            width, inner, span, 2, block(inner),
        )  # fmt: skip
        return into
    parts = x.new_empty(tokens * each, width)
    x = x if gain is None else x * gain
    for source, weight, factors, target in ((x, layer.up, scales, hidden), (hidden, layer.down, weights, parts)):
        _, n, k = weight.shape
        bm, bn, bk, warps, stages = plan(tokens * layer.top_k / routed, shared_memory(x.device), quantised)
        launch(
            _by_expert, (triton.cdiv(n, bn), total), source, *operands(weight), factors, layer.counts, members, target,
            tokens, each, n, k, source is x, bm, bn, depth(x, k, bk), warps=warps, stages=stages, pdl=AFTER_WAIT,
        )  # fmt: skip
    grid = tokens, triton.cdiv(width, 512)
    partial = weights if total - layer.shared < routed else None
    launch(_combine, grid, parts, slots, layer.counts, partial, into, each, width, total, span, block(total))
    return into
