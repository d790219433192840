"""The embeddings of a flow's times. A solver with fixed steps works them out once."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.layers.weights import Weights


def embed_times(times: Sequence[float], first: Weights, second: Weights, features: int, width: int) -> Tensor:
    """float32 [times, width]: sines and cosines of a thousand times each, through two linear layers."""
    half = features // 2
    rates = torch.exp(torch.arange(half) * (-math.log(10_000) / (half - 1)))
    angles = 1000 * torch.tensor(times, dtype=torch.float32)[:, None] * rates
    waves = torch.cat([angles.sin(), angles.cos()], 1).to(first.device.place)
    inner = F.linear(waves, first.take("weight", width, features).float(), first.take("bias", width).float())
    return F.linear(F.silu(inner), second.take("weight", width, width).float(), second.take("bias", width).float())
