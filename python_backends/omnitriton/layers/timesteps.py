"""The embeddings of a flow's times."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.layers.blocks import Block, chain, linear
from omnitriton.layers.weights import Weights

RATES = 128


def embed_times(times: Sequence[float], first: Weights, second: Weights, features: int, width: int) -> Tensor:
    """float32 [times, width]: sines and cosines of a thousand times each, through two linear layers.

    It is for a solver with fixed steps, which works them out once.
    """
    half = features // 2
    rates = torch.exp(torch.arange(half) * (-math.log(10_000) / (half - 1)))
    angles = 1000 * torch.tensor(times, dtype=torch.float32)[:, None] * rates
    waves = torch.cat([angles.sin(), angles.cos()], 1).to(first.device.place)
    inner = F.linear(waves, first.take("weight", width, features).float(), first.take("bias", width).float())
    return F.linear(F.silu(inner), second.take("weight", width, width).float(), second.take("bias", width).float())


def time_embedder(weights: Weights, width: int, activation: Block) -> Block:
    """As the original DiT's: from [times], cosines and then sines, through an MLP."""
    rates = (10_000 ** (-torch.arange(RATES) / RATES)).to(weights.device.place)

    def waves(time: Tensor) -> Tensor:
        angles = time[:, None] * rates
        return torch.cat([angles.cos(), angles.sin()], 1).to(weights.device.dtype)

    return chain(
        [waves, linear(weights / "mlp.0", 2 * RATES, width), activation, linear(weights / "mlp.2", width, width)]
    )
