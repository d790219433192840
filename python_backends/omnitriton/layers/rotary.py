"""Rotary position factors, over one axis or over time, row and column."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from omnitriton.errors import SetupError


class Rotary:
    def __init__(self, config: Any, width: int, place: torch.device, blocks: bool = False) -> None:
        parameters = config.rope_parameters
        kind = parameters.get("rope_type", "default")
        if kind == "default":
            rates, scale = 1 / parameters["rope_theta"] ** (torch.arange(0, width, 2).float() / width), 1.0
        elif kind in ("linear", "llama3", "yarn"):
            rates, scale = ROPE_INIT_FUNCTIONS[kind](config)
        else:
            raise SetupError(f"the rotary scaling {kind} is not supported")
        axes, shares = torch.zeros(width // 2, dtype=torch.long), parameters.get("mrope_section", ())
        for axis, count in list(enumerate(shares))[1:]:
            # Without `blocks`, the axes take turns, until each has had its share.
            axes[slice(sum(shares[:axis]), None) if blocks else slice(axis, len(shares) * count, len(shares))] = axis
        self._rates, self._axes = rates.repeat(2).to(place), axes.repeat(2).to(place)
        self._scales = torch.full((2, width), scale)
        self._scales[1, : width // 2] *= -1
        self._scales = self._scales.to(place)

    def __call__(self, positions: Tensor) -> Tensor:
        """Float positions [tokens, 3] to the factors [tokens, 2, width] that `attention` takes."""
        angles = positions.index_select(1, self._axes) * self._rates
        return torch.stack([angles.cos(), angles.sin()], 1) * self._scales
