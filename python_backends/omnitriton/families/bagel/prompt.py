"""What a request for a picture may ask, and its texts and pictures laid out as a generation."""

import json
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from torch import Tensor

from omnitriton.engine.generation import Injection, pack_sampling
from omnitriton.engine.sequence import Row
from omnitriton.families.bagel import Bagel
from omnitriton.families.bagel.config import LATENT_SIDE
from omnitriton.families.bagel.language_model import EditGeneration
from omnitriton.families.bagel.pictures import Size
from omnitriton.protocol.parameters import DiffusionParameters, Sampling
from omnitriton.stages.diffusion import validation

STEPS = 49  # between the makers' 50 times
GUIDANCE = 4.0
IMAGE_GUIDANCE = 2.0
FLOW_SHIFT = 3.0
THINKING = Sampling(temperature=0, max_tokens=1024)
AR_KEYS = ("max_tokens", *validation.SAMPLING_KEYS)


class Picture(NamedTuple):
    """One view of it, whose rows all have one rotary position."""

    mark: int
    vectors: Tensor  # [rows, 1, width]
    latent: bool  # the VAE's view, and not the vision encoder's


Segment = list[int] | Picture


def complete(family: Bagel, given: DiffusionParameters, edited: Size | None) -> DiffusionParameters:
    """With its gaps filled. `edited` is the size of the last picture that came with it."""
    if given.bot_task not in (None, "image", "think"):
        raise validation.refuse("bot_task", f"this model takes image or think, and not {given.bot_task}")
    # The operator's defaults come with every request, and must not fail one that has no use for them.
    defaulted = json.loads(family.settings.default_draw_parameters)
    sometimes = dict.fromkeys(AR_KEYS, given.bot_task == "think") | {"image_guidance_scale": bool(edited)}
    taken = [key for key, used in sometimes.items() if used or key in defaulted]
    validation.check_keys(given, ("n", "guidance_scale", "negative_prompt", "flow_shift", "bot_task", *taken))
    multiple = family.config.token_pixels
    side = LATENT_SIDE * multiple
    usual = {"guidance_scale": GUIDANCE, "image_guidance_scale": IMAGE_GUIDANCE, "flow_shift": FLOW_SHIFT}
    given = validation.filled(given, edited or (side, side), STEPS, **usual)
    validation.check_limits(given, family.settings, multiple, longest=side)
    return given if edited else replace(given, image_guidance_scale=None)


def count_rows(segments: list[Segment]) -> int:
    return sum(len(each.vectors if isinstance(each, Picture) else each) for each in segments)


def next_position(segments: list[Segment]) -> int:
    return sum(1 if isinstance(each, Picture) else len(each) for each in segments)


def to_generation(segments: list[Segment], sampling: Sampling, seed: int) -> EditGeneration:
    rows: list[Row] = []
    positions: list[int] = []
    injections = []
    latent_starts = set()
    for segment in segments:
        position = positions[-1] + 1 if positions else 0
        if isinstance(segment, Picture):
            injections.append(Injection(len(rows), segment.vectors))
            if segment.latent:
                latent_starts.add(len(rows))
            rows += [(-1 - segment.mark,)] * len(segment.vectors)
            positions += [position] * len(segment.vectors)
        else:
            rows += [(token,) for token in segment]
            positions += range(position, position + len(segment))
    return EditGeneration(
        rows,
        sampler_rows=pack_sampling(sampling, seed, "ar")[None],
        max_samples=sampling.max_tokens or 1,
        history=[token for (token,) in rows if token >= 0],
        positions=np.array(positions, np.float32).repeat(3).reshape(-1, 3),
        injections=injections,
        latent_starts=latent_starts,
    )
