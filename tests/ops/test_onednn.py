"""The operations for CPUs, against the plain ones."""

import pytest
import torch

from omnitriton.kernels.operands import Linear
from omnitriton.ops.onednn import OneDnnOps
from omnitriton.ops.plain import PlainOps


@pytest.mark.parametrize("epilogue", ["store", "swiglu", "logits"])
def test_half_weights_change_a_product_only_by_their_rounding(epilogue):
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(shape, generator=generator) for shape in ((3, 512), (384, 512), (384,)))
    ops = OneDnnOps().with_half_weights()
    layer = ops.prepared(Linear(weight / 20, bias, 1e-6))
    assert layer.weight.is_meta
    rounded = Linear((weight / 20).half().float(), bias, 1e-6)
    expected = PlainOps().linear(x, rounded, epilogue)
    torch.testing.assert_close(ops.linear(x, layer, epilogue), expected, atol=3e-5, rtol=0)
