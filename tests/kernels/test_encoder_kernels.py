"""The encoders' kernels against their plain twins: on a GPU if there is one, or else through the interpreter."""

import pytest
import torch

from omnitriton.kernels.operands import Segments
from omnitriton.layers.encoder import segment_tiles
from tests.kernels.test_decoder_kernels import FUSED, PLACE, PLAIN, both, close, ints, random, seeded  # noqa: F401


@pytest.mark.parametrize("tile_rows", [64, 128])
@pytest.mark.parametrize("width", [8, 64, 72, 80])
def test_segment_attention(width, tile_rows):
    runs = [(0, 1), (1, 64), (70, 137)]
    qkv = random(210, 3, 2, width)
    qkv[65:70] = qkv[207:] = torch.nan  # padding
    segments = Segments(ints([*segment_tiles(runs, tile_rows).tolist(), [0] * 4]), tile_rows)
    ours, expected = (ops.segment_attention(*qkv.unbind(1), segments) for ops in (FUSED, PLAIN))
    for first, count in runs:
        assert expected[first : first + count].isfinite().all()
        close(ours[first : first + count], expected[first : first + count])
    if PLACE.type == "cuda":  # only these take the tensor cores' path
        halves = FUSED.segment_attention(*qkv.bfloat16().unbind(1), segments)
        torch.testing.assert_close(halves[70:207].float(), expected[70:207], atol=0.03, rtol=0.03)


def test_queries_attend_to_keys_that_are_kept_by_head():
    q = random(3, 2, 16)
    (k, v) = random(2, 2, 300, 16).transpose(1, 2)
    segments = Segments(ints([[0, 1, 150, 150], [1, 2, 0, 150]]), 2)
    close(*(ops.segment_attention(q, k, v, segments) for ops in (FUSED, PLAIN)))


@pytest.mark.parametrize("width", [16, 72])
def test_rotate(width):
    qkv = random(5, 3, 3, width)
    rope = random(5, 2, width // 2)
    ours = qkv.clone()
    expected = qkv.clone()
    FUSED.rotate(ours[:, :2].flatten(1, 2), rope)
    PLAIN.rotate(expected[:, :2].flatten(1, 2), rope)
    close(ours, expected)
    assert not torch.equal(ours, qkv)


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("centred", [False, True])
def test_layer_norm(adds, centred):
    arguments = random(3, 40) + 1, random(3, 40) if adds else None, random(40), random(40) if centred else None, 1e-5
    (ours, own), (expected, theirs) = both("layer_norm", *arguments)
    close(ours, expected)
    close(own[0], theirs[0])
