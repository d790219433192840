"""From the language model's hidden states to the rows that the DiT attends to."""

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.families.mammoth.config import Config, QFormer, rounded_up
from omnitriton.layers.blocks import Block, chain, linear
from omnitriton.layers.weights import Weights

HEAD_WIDTH = 128  # that a Q-Former's heads come nearest to
CAPTION_EPS = 1e-5


class Conditioner:
    """Owns the caption's embedder, and the Q-Former that sums up a picture's tokens in a few rows."""

    def __init__(self, weights: Weights, config: Config) -> None:
        width = config.llm_config.text_config.hidden_size
        dit_width = config.gen_dit_config.hidden_size
        embedders = weights / "gen_transformer.time_caption_embed"
        shape = config.gen_image_condition_refiner_config
        self.words = _normed_linear(embedders / "caption_embedder", width, dit_width, CAPTION_EPS)
        if config.on_qwen3:
            self.picture = _q_former(embedders / "image_embedder", shape, width, dit_width)
        else:
            self.picture = chain([_q_former(weights / "gen_image_condition_refiner", shape, width, width), self.words])


def _q_former(weights: Weights, shape: QFormer, inputs: int, width: int) -> Block:
    read = _normed_linear(weights / "input_proj", inputs, width, shape.norm_eps)
    queries = weights.take("query", 1, shape.num_queries, width)[0]
    layers = [_Layer(weights / "layers" / at, shape, width) for at in range(shape.num_layers)]

    def summarise(states: Tensor) -> Tensor:
        memory = read(states)
        x = queries
        for layer in layers:
            x = layer(x, memory)
        return x

    return summarise


class _Layer:
    def __init__(self, weights: Weights, shape: QFormer, width: int) -> None:
        heads = _heads(width, shape.num_heads or max(1, width // HEAD_WIDTH))
        inner = rounded_up(4 * width, 256)
        self._norms = [_rms_norm(weights / name, width, shape.norm_eps) for name in ("ln_q1", "ln_q2", "ln_ffn")]
        self._own, self._cross = (_Attention(weights / name, width, heads) for name in ("self_attn", "cross_attn"))
        self._gate, self._up = (weights.take(f"ffn.linear_{at}.weight", inner, width) for at in (1, 3))
        self._down = weights.take("ffn.linear_2.weight", width, inner)

    def __call__(self, x: Tensor, memory: Tensor) -> Tensor:
        normed = self._norms[0](x)
        x = x + self._own(normed, normed)
        x = x + self._cross(self._norms[1](x), memory)
        normed = self._norms[2](x)
        return x + F.linear(F.silu(F.linear(normed, self._gate)) * F.linear(normed, self._up), self._down)


class _Attention:
    """As torch's `MultiheadAttention` is saved."""

    def __init__(self, weights: Weights, width: int, heads: int) -> None:
        self._heads = heads
        self._matrices = weights.take("in_proj_weight", 3 * width, width).chunk(3)
        self._biases = weights.take("in_proj_bias", 3 * width).chunk(3)
        self._out = linear(weights / "out_proj", width, width)

    def __call__(self, x: Tensor, memory: Tensor) -> Tensor:
        projected = map(F.linear, (x, memory, memory), self._matrices, self._biases)
        q, k, v = (each.unflatten(1, (self._heads, -1)).transpose(0, 1) for each in projected)
        scores = torch.bmm(q, k.mT).float() * q.shape[2] ** -0.5  # fused attention makes a plan for each new length
        return self._out(torch.bmm(scores.softmax(2).to(v.dtype), v).transpose(0, 1).flatten(1))


def _heads(width: int, asked: int) -> int:
    if width % asked == 0:
        return asked
    divisors = [count for count in range(128, 0, -1) if width % count == 0]
    return min(divisors, key=lambda count: abs(count - round(width / HEAD_WIDTH)))


def _rms_norm(weights: Weights, width: int, eps: float) -> Block:
    gain = weights.take("weight", width)
    return lambda x: F.rms_norm(x, [width], gain, eps)


def _normed_linear(weights: Weights, inputs: int, outputs: int, eps: float) -> Block:
    return chain([_rms_norm(weights / 0, inputs, eps), linear(weights / 1, inputs, outputs)])
