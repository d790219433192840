"""The flow-matching voices' kernels against their plain twins, and their solver against an exact solution."""

import math

import pytest
import torch
from test_kernels import PLACE, close, random

from omnitriton.kernels import flow as fused
from omnitriton.layers import flow_ops as plain
from omnitriton.layers.solver import EULER, THREE_EIGHTHS, Solver
from omnitriton.parameters import LARGEST


@pytest.mark.parametrize("gated", [False, True])
def test_modulate(gated):
    x, (gate, scale, shift) = random(2, 3, 200, scale=3) + 1, random(3, 200)
    others, twin = (*((random(2, 3, 200), gate) if gated else (None, None)), scale, shift, 1e-6, x.dtype), x.clone()
    close(fused.modulate(x, *others), plain.modulate(twin, *others))
    close(x, twin)


@pytest.mark.parametrize(("size", "back", "ahead"), [(24, 0, 0), (24, 1, 0), (24, 0, 1), (50, LARGEST, 0)])
def test_block_attention(size, back, ahead):
    qkv, lengths = random(2, 140, 2, 3, 24), [140, 61]
    others = random(140, 12, scale=50), torch.tensor(lengths, device=PLACE), size, back, ahead
    ours, expected = (ops.block_attention(qkv.clone(), *others) for ops in (fused, plain))
    assert ours.isfinite().all()
    for window, length in enumerate(lengths):
        close(ours[window, :length], expected[window, :length])


def test_mix_grouped(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    operands = random(2, 70, 24), random(24, 5, 12), random(24)
    close(fused.mix_grouped(*operands), plain.mix_grouped(*operands))


def test_smooth_snake():
    taps = random(12, scale=0.3)
    operands = random(3, 2, 600), torch.tensor([600, 515, 1], device=PLACE), random(2, 2, 1), taps
    close(fused.smooth_snake(*operands), plain.smooth_snake(*operands))


@pytest.mark.parametrize(("method", "error"), [(EULER, 0.05), (THREE_EIGHTHS, 1e-5)])
def test_the_solver_follows_a_guided_velocity_and_leaves_known_frames_alone(method, error):
    solver = Solver(method, 40, guidance=0.5)
    path = torch.ones(1, 2, len(solver.times) + 1, 1)

    def velocity(point, at):
        return torch.cat([point, point * 0]) * solver.times[at]

    fresh, known = solver(velocity, path, torch.tensor([[False, True]]))[0, :, :, 0]
    assert float(fresh[-1]) == pytest.approx(math.exp(1.5 / 2), rel=error)
    assert known.eq(1).all()
