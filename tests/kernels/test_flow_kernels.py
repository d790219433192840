"""The flow-matching voices' kernels against their plain twins, and their solver against an exact solution."""

import math

import pytest
import torch

from omnitriton.kernels.operands import Block, WindowConv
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
@pytest.mark.parametrize("paged", [False, True])
def test_block_attention(size, back, ahead, paged):
    """Two windows and a block of padding. The first follows two pages, and the second fills one."""
    cached = 2 * paged
    blocks = torch.zeros(6, Block.PAGES + 2, dtype=torch.int32, device=PLACE)
    blocks[:5, Block.INDEX] = torch.tensor([cached, cached + 1, cached + 2, 0, 1])
    blocks[:3, Block.CACHED] = cached
    blocks[:3, Block.PAGES :] = torch.tensor([3, 1])
    blocks[:5, Block.LENGTH] = torch.tensor([(cached + 3) * size - 7] * 3 + [2 * size] * 2)
    blocks[3, Block.KEEP] = 2 * paged
    qkv = random(12, size, 2, 3, 24)
    rotation = random(5 * size, 2, 12)
    cache = random(4, 2, size, 2, 2, 24)
    caches = (cache.clone(), cache.clone()) if paged else (None, None)
    ours = FUSED.block_attention(qkv.clone(), rotation, blocks, caches[0], back, ahead)
    close(ours, PLAIN.block_attention(qkv, rotation, blocks, caches[1], back, ahead))
    if paged:
        close(*caches)
        assert not torch.equal(caches[0], cache)


def test_mix_grouped(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    operands = random(2, 54, 24), random(24, 5, 12), random(24)
    close(FUSED.mix_grouped(*operands), PLAIN.mix_grouped(*operands))


@pytest.mark.parametrize(("channels", "before", "adds"), [(24, 3, False), (96, 6, True)])
def test_window_conv(monkeypatch, channels, before, adds):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    layer = WindowConv(random(channels, 3, channels, scale=0.1), random(channels), before, dilation=3)
    operands = random(2, 45, channels), layer, random(2, 45, channels) if adds else None
    close(FUSED.window_conv(*operands), PLAIN.window_conv(*operands))


def test_snake_stays_finite_in_half_precision():
    x = random(2, 100, 3)
    x[0, 0, 0] = 1e6
    ours, expected = (ops.snake(x, torch.ones(2, 3, device=PLACE), torch.float16) for ops in (FUSED, PLAIN))
    torch.testing.assert_close(ours, expected, atol=2e-3, rtol=2e-3)
    assert ours.isfinite().all()


def test_smooth_snake():
    taps = random(12, scale=0.3)
    operands = random(3, 300, 3), torch.tensor([300, 215, 1], device=PLACE), random(2, 3), taps, torch.float32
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
