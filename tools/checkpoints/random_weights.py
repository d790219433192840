"""Weights for tiny checkpoints."""

import math
import zlib

import numpy as np
import torch
from torch import Tensor


def randomise(model: torch.nn.Module) -> None:
    """Stock initialisation leaves routers at zero and hides whole branches, so that any port would match."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in sorted(model.state_dict().items()):
        if tensor.ndim == 1:
            gain = name.endswith(("weight", "scale", "gamma", "cluster_usage", "initialized"))
            mean = float(gain)
            deviation = 0.2 if gain or name.endswith(("alpha", "beta")) else 0.02
        elif any(word in name for word in ("embed_tokens", "embedding", "embed_sum")):
            mean = 0.0
            deviation = 1.0
        else:
            inputs = tensor.shape[-1] if ".experts." in name else tensor[0].numel()
            mean = 0.0
            deviation = (0.6 if name.startswith(("code2wav.decoder", "decoder.decoder")) else 1.0) * inputs**-0.5
        tensor.data.normal_(mean, deviation, generator=generator)


def lasting_tensor(name: str, shape: tuple[int, ...]) -> Tensor:
    """NumPy's old generator never changes, so recorded outputs stay true."""
    draw = torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape))
    if len(shape) == 1:
        gain = 2 if "q_norm" in name else 1  # sharp attention, so that a picture's many rows do not average out
        return gain + draw * 0.2 if name.endswith("weight") else draw * 0.05
    if name.endswith(("embed_tokens.weight", "pos_embed", "position_embedding.weight")):
        return draw * 0.5
    return draw * (0.5 if name.endswith("decoder.conv_out.weight") else 1) / math.sqrt(math.prod(shape[1:]))
