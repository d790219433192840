"""The DiT's kernels equal their plain twins: on a GPU, or else in the interpreter."""

import pytest
import torch

from omnitriton.kernels.packing import JointHeads
from omnitriton.layers.joint_dit import Member, pack
from omnitriton.ops.fused import FusedOps
from omnitriton.ops.plain import PlainOps

PLACE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
CLOSE = {"atol": 0.06, "rtol": 0.03} if PLACE == "cuda" else {"atol": 1e-4, "rtol": 1e-4}
PLAIN = PlainOps()
FUSED = FusedOps()
COUNT = 3
WIDTH = 128 if PLACE == "cuda" else 16


def random(*shape, dtype=DTYPE):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(PLACE, dtype)


@pytest.fixture(scope="module")
def packing():
    """Whole blocks of keys and a part of one, a sequence with no text, and one with a memory."""
    members = []
    for at, (text, picture, memory) in enumerate([(5, 131, 0), (0, 7, 0), (33, 12, 70)]):
        angles = random(text + picture, WIDTH // 2, dtype=torch.float32)
        rope = torch.stack([angles.cos(), angles.sin()], 1)
        groups = torch.tensor([2 * at] * text + [2 * at + 1] * picture, dtype=torch.int32)
        members.append(Member(rope[:text], rope[text:], groups, [random(memory, 1)] if memory else None))
    return pack(members)


@pytest.mark.parametrize("half", [0, 1, 2])
def test_modulate(half):
    x = random(9, 48)
    mods = random(3, 6, 48)
    groups = torch.arange(9, dtype=torch.int32, device=PLACE) % 3
    given = x, x.flip(0) if half else None, mods, half, groups, 1e-6
    torch.testing.assert_close(FUSED.modulate(*given), PLAIN.modulate(*given), **CLOSE)


@pytest.mark.parametrize(("like_glm", "group"), [(False, 1), (True, 1), (False, COUNT)])
def test_turn(packing, like_glm, group):
    heads = JointHeads(COUNT, WIDTH, 1e-6, like_glm, like_glm, group)
    gains = random(2, 2, WIDTH)
    results = [random(packing.sequences[-1].memory.stop, heads.row_width) + 0.5 for _ in range(2)]
    for ops, qkv in zip((FUSED, PLAIN), results, strict=True):
        ops.qk_norm_rope(qkv, gains, heads, packing)
    torch.testing.assert_close(*results, **CLOSE)


@pytest.mark.parametrize(("count", "group"), [(COUNT, 1), (4, 2)])
def test_attend_and_keep_a_sequence_of_nans_to_itself(packing, count, group):
    heads = JointHeads(count, WIDTH, 0, False, False, group)
    qkv = random(packing.sequences[-1].memory.stop, heads.row_width)
    qkv[list(packing.sequences[1].picture)] = torch.nan
    ours = FUSED.joint_attention(qkv, heads, packing)
    torch.testing.assert_close(ours, PLAIN.joint_attention(qkv, heads, packing), equal_nan=True, **CLOSE)
    assert ours.isnan().any(1).sum() == len(packing.sequences[1].picture)


@pytest.mark.parametrize("gelu", [False, True])
def test_quantise(gelu):
    (small, scales), (expected, expected_scales) = (ops.quantise(random(5, 80), gelu) for ops in (FUSED, PLAIN))
    torch.testing.assert_close(scales, expected_scales)
    # The interpreter may round to the other neighbour.
    assert (small.float() - expected.float()).norm() < (0.01 if PLACE == "cuda" else 0.2) * expected.float().norm()


@pytest.mark.parametrize("rotates", [False, True])
def test_row_norm_rope(rotates):
    angles = random(1, 5, 1, WIDTH // 2, dtype=torch.float32).repeat_interleave(2, 3)
    rotation = (angles.cos(), angles.sin()) if rotates else None
    ours, expected = (random(10, COUNT * WIDTH) for _ in range(2))
    FUSED.row_norm_rope(ours, random(COUNT * WIDTH), 1e-6, rotation)
    PLAIN.row_norm_rope(expected, random(COUNT * WIDTH), 1e-6, rotation)
    torch.testing.assert_close(ours, expected, **CLOSE)
