"""Rotary position factors, over one axis or over time, row and column."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from omnitriton.layers.decoder_config import STRETCHED
from omnitriton.protocol.errors import SetupError

FULL_ATTENTION = "full_attention"  # transformers' two `layer_types`
SLIDING_ATTENTION = "sliding_attention"


class Rotary:
    def __init__(
        self, config: Any, width: int, place: torch.device, blocks: bool = False, layer_type: str | None = None
    ) -> None:
        """If only a part of a head is rotated, its channels must be in `paired_order`."""
        parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        kind = parameters.get("rope_type", "default")
        rotated = _rotated_width(parameters, width)
        if kind in ("default", STRETCHED):
            rates = 1 / parameters["rope_theta"] ** (torch.arange(0, rotated, 2).float() / rotated)
            scale = 1.0
            if kind == STRETCHED:
                rates /= torch.tensor(parameters["factors"])
                scale = parameters["attention_factor"]
        elif kind in ("linear", "llama3", "yarn", "longrope"):
            rates, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
        else:
            raise SetupError(f"the rotary scaling {kind} is not supported")
        axes = torch.zeros(width // 2, dtype=torch.long)
        shares = parameters.get("mrope_section", ())
        for axis, count in list(enumerate(shares))[1:]:
            # Without `blocks`, the axes take turns, until each has had its share.
            axes[slice(sum(shares[:axis]), None) if blocks else slice(axis, len(shares) * count, len(shares))] = axis
        if "axes" in parameters:  # each rate's, spelt out
            axes[: rotated // 2] = torch.tensor(parameters["axes"])
        still = 0, (width - rotated) // 2
        self._rates = F.pad(rates, still).repeat(2).to(place)
        self._axes = axes.repeat(2).to(place)
        self._scales = F.pad(torch.full((rotated // 2,), float(scale)), still, value=1).repeat(2, 2)
        self._scales[1, : width // 2] *= -1
        self._scales = self._scales.to(place)

    def __call__(self, positions: Tensor) -> Tensor:
        """Float positions [tokens, 3] to the factors [tokens, 2, width] that `attention` takes."""
        angles = positions.index_select(1, self._axes) * self._rates
        return torch.stack([angles.cos(), angles.sin()], 1) * self._scales


class RotaryByLayer:
    """For a model whose layers with a window have rates of their own."""

    def __init__(self, config: Any, width: int, place: torch.device) -> None:
        self._each = [Rotary(config, width, place, layer_type=kind) for kind in (FULL_ATTENTION, SLIDING_ATTENTION)]

    def __call__(self, positions: Tensor) -> Tensor:
        """[2, tokens, 2, width]: the factors for a layer with no window, and for one with."""
        return torch.stack([rotary(positions) for rotary in self._each])


def paired_order(config: Any, width: int) -> Tensor | None:
    """Attention pairs channels that are half a head apart. If only the first of a head's are rotated, this order of
    its queries and keys puts the pairs there.
    """
    rotated = _rotated_width(config.rope_parameters, width)
    if rotated == width:
        return None
    return torch.cat([torch.arange(rotated).view(2, -1), torch.arange(rotated, width).view(2, -1)], 1).flatten()


def _rotated_width(parameters: dict[str, Any], width: int) -> int:
    return int(width * (parameters.get("partial_rotary_factor") or 1))
