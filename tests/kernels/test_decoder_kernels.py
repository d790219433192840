"""Each fused kernel against its plain twin: on a GPU if there is one, or else through the kernel interpreter."""

import copy

import numpy as np
import pytest
import torch
import transformers

from omnitriton.engine.generation import NEVER, STOP_TOKEN, pack_sampling
from omnitriton.engine.input_buffers import StepInputs
from omnitriton.kernels import attention, linear, persistent, plans
from omnitriton.kernels.operands import PAGE, Conv, Experts, GroupedRouting, Heads, Layout, Linear, SamplerColumn
from omnitriton.kernels.plans import Plan
from omnitriton.layers.decoder import Decoder, DecoderVariant
from omnitriton.loading.weights import RandomWeights
from omnitriton.ops.device import Device
from omnitriton.ops.fused import FusedOps
from omnitriton.ops.plain import PlainOps
from omnitriton.protocol.parameters import Sampling

PLACE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PLAIN = PlainOps()
FUSED = FusedOps()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random(*shape, scale=1.0):
    return (torch.randn(shape) * scale).to(PLACE)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=PLACE)


def both(name, *arguments):
    """For each twin: its result, and its own copy of the arguments afterwards."""
    copies = [copy.deepcopy(arguments) for _ in range(2)]
    return [(getattr(ops, name)(*own), own) for ops, own in zip((FUSED, PLAIN), copies, strict=True)]


def close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=2e-4, equal_nan=True)


@pytest.mark.parametrize("rows", [1, 3, 20, 70])
@pytest.mark.parametrize(
    ("epilogue", "outputs", "inputs", "eps"),
    [
        ("store", 40, 48, 1e-5),
        ("add", 24, 300, None),
        ("swiglu", 44, 128, 1e-5),
        ("geglu", 44, 48, 1e-5),
        ("gelu", 44, 48, 1e-5),
        ("logits", 9, 700, 1e-5),
    ],
)
def test_linear(rows, epilogue, outputs, inputs, eps):
    layer = Linear(random(outputs, inputs, scale=0.2), random(outputs) if epilogue == "store" else None, eps)
    into = random(rows, outputs) if epilogue == "add" else None
    (ours, _), (expected, _) = both("linear", random(rows, inputs, scale=3), layer, epilogue, into)
    close(ours, expected)


def test_linear_split_along_its_inner_axis():
    x = random(20, 128)
    layer = Linear(random(40, 128, scale=0.2))
    into = random(20, 40)
    normed = linear.add_in_parts(x, layer, ours := into.clone(), 1e-5, Plan("tiled", 16, 16, 16, split=4))
    close(ours, PLAIN.linear(x, layer, "add", into))
    close(normed, PLAIN.normalise(into, 1e-5))


def test_adding_a_normalised_branch():
    (ours, our_state), (expected, state) = both(
        "add_normalised", random(3, 40, scale=5), random(40), random(3, 40), 1e-5
    )
    close(ours, expected)
    close(our_state[2], state[2])


@pytest.mark.parametrize(("outputs", "inputs"), [(151_936, 4096), (200_064, 3072), (262_144, 1152), (262_208, 5376)])
def test_one_rows_logits_fit_a_grid(outputs, inputs):
    assert plans.by_rule(1, outputs, inputs, 2, 200_000).grid(1, outputs)[1] <= 65_535


def test_a_decoder_passes_its_normalised_sums_on(monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Qwen3Config(**sizes, num_key_value_heads=1, head_dim=16)
    split = {"add": Plan("tiled", 16, 16, 16, split=2)}
    monkeypatch.setattr(plans, "choose", lambda x, layer, epilogue: split.get(epilogue, Plan("tiled", 16, 16, 16)))
    layout = Layout(ints([0, 1, 2]), ints([[0, 3, 0, 0]]), ints([0]), 3)
    x = random(3, 32)
    results = []
    for ops in (FUSED, PLAIN):
        decoder = Decoder(RandomWeights(Device(PLACE, torch.float32, ops)), config, DecoderVariant())
        results.append(decoder(x.clone(), decoder.rotary(x[:, :3]), decoder.new_cache(PAGE), layout))
    close(*results)


@pytest.mark.parametrize("index", [0, 7, 15])
@pytest.mark.parametrize("many", [0, 1024])
def test_attention_within_one_page(monkeypatch, index, many):
    monkeypatch.setattr(attention, "MANY_WARPS", many)
    heads = Heads(4, 2, 24, None, 1 + random(2, 24, scale=0.2))
    pages = ints([2, 0, 1])
    layout = Layout(pages * PAGE + index, ints([[row, 1, index, row] for row in range(3)]), pages, 1, one_page=True)
    (ours, our_state), (expected, state) = both(
        "attention", random(3, 192), heads, random(3, 2, 24), random(48, 2, 2, 24), layout
    )
    close(ours, expected)
    close(our_state[3], state[3])


def test_embed():
    ids = ints([[1, -1, 4, 0], [-1, -1, -1, 0], [2, 2, 3, 0]])[:, :3]
    close(FUSED.embed(ids, table := random(5, 300)), PLAIN.embed(ids, table))


@pytest.mark.parametrize(("decode", "many", "parts"), [(True, 512, 1), (True, 512, 4), (False, 512, 1), (False, 0, 1)])
@pytest.mark.parametrize(
    ("count", "kv_count", "width", "window", "normed"),
    [(8, 1, 32, None, True), (6, 2, 24, None, False), (2, 2, 16, 20, False), (2, 1, 256, 40, True)],
)
def test_attention(monkeypatch, decode, many, parts, count, kv_count, width, window, normed):
    monkeypatch.setattr(attention, "MANY_PROGRAMS", many)
    heads = Heads(count, kv_count, width, window, 1 + random(2, width, scale=0.2) if normed else None)
    runs = [(0, 1, 0), (16, 17, 1), (150, 151, 3)] if decode else [(0, 3, 0), (16, 17, 1), (110, 151, 3)]
    tokens = 4 if decode else 48
    tile = 1 if decode else FUSED.tile_tokens(heads)
    staging = StepInputs(Device(PLACE, torch.float32, FUSED), tokens, tokens, 20)
    pages = np.random.default_rng(0).permutation(13)
    staging.send(runs, pages.astype(np.int32), tile)
    cache = torch.full((13 * PAGE, 2, kv_count, width), torch.nan, device=PLACE)  # what was never written is never read
    for start, _, table in runs:
        slots = [pages[table + at // PAGE] * PAGE + at % PAGE for at in range(start)]
        cache[slots] = random(start, 2, kv_count, width)
    qkv = random(tokens, (count + 2 * kv_count) * width)
    rope = random(tokens, 2, width, scale=0.7)
    layout = staging.layout(tokens, 4, tile, parts)
    (ours, our_state), (expected, state) = both("attention", qkv, heads, rope, cache, layout)
    close(ours[layout.slots >= 0], expected[layout.slots >= 0])
    close(our_state[3], state[3])


def test_attention_to_whole_sequences():
    heads = Heads(4, 2, 24, None, 1 + random(2, 24, scale=0.2))
    tile = FUSED.tile_tokens(heads)
    staging = StepInputs(Device(PLACE, torch.float32, FUSED), 96, 8, 8, lengths=(8,))
    staging.host["lengths"][:5] = [1, 70, 70, 70, 9]
    staging.send([(0, 1, 0), (0, 70, 1), (0, 9, 6)], np.arange(7, dtype=np.int32), tile)
    qkv = random(96, 192)
    rope = random(96, 2, 24, scale=0.7)
    cache = torch.full((7 * PAGE, 2, 2, 24), torch.nan, device=PLACE)
    (ours, _), (expected, _) = both("attention", qkv, heads, rope, cache, staging.layout(96, 3, tile))
    close(ours[:80], expected[:80])
    close(expected[1:71], PLAIN.masked_attention(qkv[1:71], heads, rope[1:71], None))


@pytest.mark.parametrize(("length", "width", "normed"), [(3, 128, False), (11, 24, True), (37, 64, False)])
def test_short_attention(length, width, normed):
    heads = Heads(4, 2, width, None, 1 + random(2, width, scale=0.2) if normed else None)
    arguments = random(3 * length, 8 * width), heads, random(length, 2, width, scale=0.7)
    close(FUSED.short_attention(*arguments), PLAIN.short_attention(*arguments))


@pytest.mark.parametrize("tokens", [1, 2, 5, 40])
@pytest.mark.parametrize(("shared", "renormalise", "here"), [(0, True, 6), (2, False, 6), (1, True, 2)])
def test_experts(tokens, shared, renormalise, here):
    total = here + shared
    width = 40
    inner = 12
    router = Linear(random(6 + bool(shared), width, scale=0.3), None, 1e-6)
    up = random(total, 2 * inner, width, scale=0.2)
    down = random(total, width, inner, scale=0.3)
    layer = Experts(router, up, down, 3, shared, renormalise, ints([0] * total), first=(6 - here) // 2)
    x = random(tokens, width, scale=2)
    slots = ints(range(tokens))
    slots[4::5] = -1
    (ours, our_state), (expected, _) = both("experts", x, layer, slots, x if here == 6 else torch.zeros_like(x))
    close(ours[slots >= 0], expected[slots >= 0])
    assert not our_state[1].counts.any()


@pytest.mark.parametrize(("tokens", "here"), [(2, 16), (9, 16), (9, 4)])
def test_experts_chosen_by_groups_with_a_router_for_each_kind_of_token(tokens, here):
    width = 40
    router = Linear(random(3 * 16 + 1, width, scale=0.3), None, 1e-6)
    matrices = random(here + 1, 24, width, scale=0.2), random(here + 1, width, 12, scale=0.3)
    grouped = GroupedRouting(random(3, 16, scale=0.5).float() - 2, groups=4, kept_groups=2, scale=2.5)
    layer = Experts(router, *matrices, 3, 1, True, ints([0] * (here + 1)), (16 - here) // 2, grouped)
    x = random(tokens, width, scale=2)
    routers = ints([(token + 1) % 3 for token in range(tokens)])
    (ours, _), (expected, _) = both("experts", x, layer, ints(range(tokens)), torch.zeros_like(x), routers)
    close(ours, expected)


@pytest.mark.parametrize("vocabulary", [300, 20_000])
@pytest.mark.parametrize("nucleus_first", [False, True])
def test_sampling(vocabulary, nucleus_first):
    each = [
        Sampling(temperature=0),
        Sampling(temperature=0, repetition_penalty=3),
        Sampling(temperature=1),
        Sampling(temperature=2, top_k=1),
        Sampling(temperature=0.9, top_k=50, repetition_penalty=1.5),
        Sampling(temperature=3, top_k=5, top_p=0.5),
        Sampling(temperature=1.5, top_p=0.3),
        Sampling(temperature=1, top_p=1e-30),
    ] * 3
    sampler_rows = np.stack([pack_sampling(sampling, seed, "test") for seed, sampling in enumerate(each)])
    sampler_rows[:, SamplerColumn.SLOT] = np.arange(len(each))[::-1]
    sampler_rows[:, SamplerColumn.STEP] = 7
    sampler_rows[::2, SamplerColumn.BAN] = STOP_TOKEN
    seen = (random(len(each), vocabulary) > 0).to(torch.int8)
    bans = torch.randint(NEVER + 1, (vocabulary,)).to(PLACE, torch.int8)
    (_, ours), (_, expected) = both(
        "sample",
        random(len(each), vocabulary, scale=2),
        ints(sampler_rows),
        seen,
        bans,
        ints([0] * len(each)),
        3,
        nucleus_first,
    )
    assert ours[4].tolist() == expected[4].tolist()
    assert torch.equal(ours[2], expected[2])


def test_normal_noise_is_normal_and_differs_by_seed_and_step():
    sampler_rows = np.stack([[pack_sampling(Sampling(temperature=0.5), seed, "test")] * 2 for seed in (1, 2, 2)])
    sampler_rows[:, :, SamplerColumn.STEP] = [[3], [3], [4000]]
    own = ints(sampler_rows)[:, 1]
    noise = PLAIN.normal_noise(own, 5000)
    close(FUSED.normal_noise(own, 5000), noise)
    assert (noise.mean().item(), noise.std().item()) == pytest.approx((0, 0.5), abs=0.015)
    assert (noise.abs() > 1).float().mean().item() == pytest.approx(0.0455, abs=0.007)
    assert torch.cat([noise[:, 1:], noise[:1, :-1]]).corrcoef().triu(1).abs().max() < 0.05


@pytest.mark.parametrize(
    ("inputs", "outputs", "taps", "dilation", "skip", "rate"),
    [(32, 20, 7, 3, 5, 4), (12, 36, 2, 1, 0, 1), (64, 64, 1, 1, 0, 2), (6, 1, 7, 1, 9, 30)],
)
def test_conv(inputs, outputs, taps, dilation, skip, rate):
    state = random(4, (taps - 1) * dilation, inputs)
    snake = random(2, outputs) if outputs > 1 else None
    layer = Conv(random(outputs, taps, inputs, scale=0.2), random(outputs), state, dilation, skip, snake)
    chunks = [(2, 0, 3), (0, 9, 1), (3, 1, 6)]  # slot, position, frames
    frames = ints(
        [[slot, at, position + at, at == n - 1] for slot, position, n in chunks for at in range(n)] + [[0] * 4] * 2
    )
    x = random(len(frames) * rate, inputs)
    residual = random(len(frames) * rate, outputs)
    (ours, our_state), (expected, state) = both("conv", x, layer, frames, residual, residual)
    close(ours[: 10 * rate], expected[: 10 * rate])
    close(our_state[4][: 10 * rate], state[4][: 10 * rate])
    close(our_state[1].state[[0, 1, 3]], state[1].state[[0, 1, 3]])


@pytest.mark.parametrize(("channels", "dilation", "skip", "rate"), [(48, 3, 5, 4), (96, 1, 0, 7)])
def test_residual_unit(monkeypatch, channels, dilation, skip, rate):
    def layer(taps):
        state = random(4, (taps - 1) * dilation, channels)
        weight = random(channels, taps, channels, scale=0.05)
        return Conv(weight, random(channels), state, dilation, skip, random(2, channels, scale=0.5))

    monkeypatch.setattr(plans, "choose_unit", lambda _: Plan("tiled", 16))
    chunks = [(2, 0, 3), (0, 9, 1), (3, 1, 6)]
    frames = ints([[slot, at, position + at, at == n - 1] for slot, position, n in chunks for at in range(n)])
    x, residual = random(2, len(frames) * rate, channels)
    operands = x.clone(), layer(7), layer(1), frames, residual.clone()
    (ours, our_operands), (expected, their_operands) = both("residual_unit", *operands)
    close(ours, expected)
    close(our_operands[4], their_operands[4])
    close(our_operands[1].state[[0, 1, 3]], their_operands[1].state[[0, 1, 3]])


def test_the_persistent_predictor_compiles_for_hopper():
    """It has no interpreter. `make bench CASE=qwen3-tts-checks` compares its results."""
    assert b"predictor_pass" in persistent.compile_cubin(5, 1e-6, 1e-6)
