"""The flow-matching voices' kernels against their plain twins, and their solver against an exact solution."""

import math

import pytest
import torch

from omnitriton.layers.ode_solver import EULER, THREE_EIGHTHS, Solver
from omnitriton.protocol.parameters import LARGEST
from tests.kernels.test_decoder_kernels import FUSED, PLACE, PLAIN, close, random


@pytest.mark.parametrize("gated", [False, True])
def test_adaptive_norm(gated):
    x = random(2, 3, 200, scale=3) + 1
    (gate, scale, shift) = random(3, 200)
    others = (*((random(2, 3, 200), gate) if gated else (None, None)), scale, shift, 1e-6, x.dtype)
    twin = x.clone()
    close(FUSED.adaptive_norm(x, *others), PLAIN.adaptive_norm(twin, *others))
    close(x, twin)


@pytest.mark.parametrize(("size", "back", "ahead"), [(24, 0, 0), (24, 1, 0), (24, 0, 1), (50, LARGEST, 0)])
def test_block_attention(size, back, ahead):
    qkv = random(2, 140, 2, 3, 24)
    lengths = [140, 61]
    others = random(140, 12, scale=50), torch.tensor(lengths, device=PLACE), size, back, ahead
    ours, expected = (ops.block_attention(qkv.clone(), *others) for ops in (FUSED, PLAIN))
    assert ours.isfinite().all()
    for window, length in enumerate(lengths):
        close(ours[window, :length], expected[window, :length])


def test_mix_grouped(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    operands = random(2, 70, 24), random(24, 5, 12), random(24)
    close(FUSED.mix_grouped(*operands), PLAIN.mix_grouped(*operands))


def test_smooth_snake():
    taps = random(12, scale=0.3)
    operands = random(3, 2, 600), torch.tensor([600, 515, 1], device=PLACE), random(2, 2, 1), taps
    close(FUSED.smooth_snake(*operands), PLAIN.smooth_snake(*operands))


@pytest.mark.parametrize(("method", "error"), [(EULER, 0.05), (THREE_EIGHTHS, 1e-5)])
def test_the_solver_follows_a_guided_velocity_and_leaves_known_frames_alone(method, error):
    solver = Solver(method, 40, guidance=0.5)
    path = torch.ones(1, 2, len(solver.times) + 1, 1)

    def velocity(point, at):
        return torch.cat([point, point * 0]) * solver.times[at]

    fresh, known = solver(velocity, path, torch.tensor([[False, True]]))[0, :, :, 0]
    assert float(fresh[-1]) == pytest.approx(math.exp(1.5 / 2), rel=error)
    assert known.eq(1).all()
