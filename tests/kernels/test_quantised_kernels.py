"""The kernels for quantised matrices against their plain twins."""

from dataclasses import replace

import pytest
import torch

from omnitriton.kernels import quantised_linear
from omnitriton.kernels.operands import Experts, Linear, QuantisedMatrix
from omnitriton.ops.quantised import dense, pack, quantise
from omnitriton.protocol.quantisation import Scheme
from tests.kernels.test_decoder_kernels import PLACE, PLAIN, both, close, ints, random, seeded  # noqa: F401


def matrix(scheme, *shape, zeros=False, gain=False, order=False):
    made = quantise(random(*shape, scale=0.1), scheme)
    made = replace(made, scales=made.scales * (1 + random(*made.scales.shape, scale=0.2)))
    if zeros:
        made = replace(made, zeros=torch.randint_like(made.scales, 7).to(torch.uint8) + made.middle - 3)
    if order:
        made = replace(made, order=torch.randperm(shape[-1]).to(PLACE))
    return replace(made, gain=1 + random(shape[-1], scale=0.3)) if gain else made


@pytest.mark.parametrize(("encoding", "bits"), [("fp8", 8), ("int8", 8), ("int4", 4)])
def test_every_value_is_widened_exactly_in_every_place_of_a_word(encoding, bits):
    values = (torch.arange(256) + torch.arange(8)[:, None]).to(PLACE, torch.uint8) & (1 << bits) - 1
    values[values & 127 == 127] = 0  # FP8's NaN
    made = QuantisedMatrix(encoding, pack(values, bits), torch.full((8, 1), 0.25, device=PLACE), 256)
    assert quantised_linear.widen(made, torch.float32).equal(dense(made, torch.float32))


@pytest.mark.parametrize("rows", [1, 2, 5, 40, 130])
@pytest.mark.parametrize(
    ("epilogue", "outputs", "inputs", "scheme", "options"),
    [
        ("store", 40, 96, Scheme("int4", 32), {"zeros": True, "gain": True}),
        ("add", 24, 328, Scheme("fp8", 128), {}),
        ("swiglu", 44, 128, Scheme("int8", None), {"gain": True}),
        ("geglu", 20, 64, Scheme("int4", 8), {"gain": True, "order": True}),
        ("add", 6, 4608, Scheme("int4", 128), {}),
    ],
)
def test_linear(rows, epilogue, outputs, inputs, scheme, options):
    made = matrix(scheme, outputs, inputs, **options)
    bias = random(outputs) if epilogue == "store" else None
    layer = Linear(torch.empty(made.shape, device="meta"), bias, None if epilogue == "add" else 1e-5, quantised=made)
    into = random(rows, outputs) if epilogue == "add" else None
    (ours, _), (expected, _) = both("linear", random(rows, inputs, scale=2), layer, epilogue, into)
    close(ours, expected)


@pytest.mark.parametrize("inputs", [512, 1160])
def test_a_long_product_is_added_in_parts_and_normalised(inputs):
    made = matrix(Scheme("int4", 32), 40, inputs, zeros=True)
    layer = Linear(torch.empty(made.shape, device="meta"), quantised=made)
    (normed, ours), (_, expected) = both("add", random(5, inputs), layer, random(5, 40), 1e-5)
    close(ours[2], expected[2])
    close(normed, PLAIN.normalise(expected[2], 1e-5))


@pytest.mark.parametrize("tokens", [1, 2, 5, 110])
@pytest.mark.parametrize(("scheme", "zeros"), [(Scheme("int4", 8), True), (Scheme("fp8", None), False)])
def test_experts(tokens, scheme, zeros):
    width = 40
    inner = 24
    up = matrix(scheme, 6, 2 * inner, width, zeros=zeros, gain=True)
    down = matrix(scheme, 6, width, inner, zeros=zeros)
    layer = Experts(Linear(random(6, width, scale=0.3), None, 1e-6), up, down, 3, 0, True, ints([0] * 6))
    x = random(tokens, width, scale=2)
    (ours, _), (expected, _) = both("experts", x, layer, ints(range(tokens)), x)
    close(ours, expected)
