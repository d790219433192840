"""Rotary positions. Video and sound share one time axis, on which each person's references lie far past the end."""

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.families.dreamid.config import AUDIO_LATENTS, VIDEO_LATENTS

FACE_SPACING = 150  # from one person's to the next
# These two are 31 / 157 and the spacing over that, as the makers' bfloat16 gives them.
AUDIO_TICK = 0.197265625
VOICE_SPACING = 760


def video_angles(head: int, faces: int, rows: int, columns: int) -> Tensor:
    """[tokens, head / 2]"""
    times = torch.cat([torch.arange(VIDEO_LATENTS), FACE_SPACING * torch.arange(1, faces + 1)])
    places = torch.cartesian_prod(times, torch.arange(rows), torch.arange(columns))
    return torch.cat([places[:, axis, None] * _rates(pairs) for axis, pairs in enumerate(_pairs(head))], 1)


def audio_angles(head: int, voices: list[int]) -> Tensor:
    """`voices` has each one's length. Only the pairs that a video turns by time are turned."""
    own = [VOICE_SPACING * person + torch.arange(length) for person, length in enumerate(voices, 1)]
    angles = torch.cat([torch.arange(AUDIO_LATENTS), *own])[:, None] * AUDIO_TICK * _rates(_pairs(head)[0])
    return F.pad(angles, (0, head // 2 - angles.shape[1]))


def _pairs(head: int) -> tuple[int, int, int]:
    return head // 2 - 2 * (head // 6), head // 6, head // 6


def _rates(pairs: int) -> Tensor:
    return 10_000 ** -(torch.arange(pairs) / pairs)
