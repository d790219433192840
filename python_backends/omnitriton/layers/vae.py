"""The parts of a latent-diffusion VAE, under the original's tensor names. `kernel` has two axes, or for video three."""

import torch.nn.functional as F
from torch import Tensor

from omnitriton.layers.blocks import Block, chain, conv, group_norm
from omnitriton.layers.weights import Weights

EPS = 1e-6

Kernel = tuple[int, ...]


def normed_conv(weights: Weights, suffix: str, inputs: int, outputs: int, kernel: Kernel) -> Block:
    norm = group_norm(weights / f"norm{suffix}", inputs, EPS)
    return chain([norm, F.silu, conv(weights / f"conv{suffix}", inputs, outputs, kernel)])


def residual(weights: Weights, inputs: int, outputs: int, kernel: Kernel) -> Block:
    first = normed_conv(weights, "1", inputs, outputs, kernel)
    second = normed_conv(weights, "2", outputs, outputs, kernel)
    skip = _pointwise(weights / "nin_shortcut", inputs, outputs, kernel) if inputs != outputs else chain([])
    return lambda x: second(first(x)).add_(skip(x))


def middle(weights: Weights, width: int, kernel: Kernel) -> Block:
    own = weights / "attn_1"
    norm = group_norm(own / "norm", width, EPS)
    *projections, out = (_pointwise(own / name, width, width, kernel) for name in ("q", "k", "v", "proj_out"))

    def attend(x: Tensor) -> Tensor:
        normed = norm(x)
        q, k, v = (project(normed).flatten(2).mT[:, None].contiguous() for project in projections)
        return x + out(F.scaled_dot_product_attention(q, k, v)[:, 0].mT.reshape(x.shape))

    before, after = (residual(weights / name, width, width, kernel) for name in ("block_1", "block_2"))
    return chain([before, attend, after])


def _pointwise(weights: Weights, inputs: int, outputs: int, kernel: Kernel) -> Block:
    return conv(weights, inputs, outputs, (1,) * len(kernel))
