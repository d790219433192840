"""GLM-Image's language model, as the engine runs it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from omnitriton.engine.generation import NEVER
from omnitriton.engine.model import Model
from omnitriton.kernels.operands import Heads, Layout, Linear
from omnitriton.layers.decoder import Decoder, head_width
from omnitriton.layers.rotary import Rotary
from omnitriton.layers.weights import Weights


class _Layer(NamedTuple):
    qkv: Linear
    out: Linear
    up: Linear
    down: Linear
    gains: Tensor  # [2, width]: of the norms after attention and after the MLP


class _PartialRotary(Rotary):
    """Only a part of each head is rotated, in three runs of rates: for time, row and column."""

    def __init__(self, config: Any, width: int, place: torch.device) -> None:
        super().__init__(config, width, place)
        sections = config.rope_parameters.get("mrope_section", [8, 12, 12])
        rotary_pairs = sum(sections)
        rates = torch.zeros(width // 2)
        axes = torch.zeros(width // 2, dtype=torch.long)
        rates[:rotary_pairs] = 1 / config.rope_parameters["rope_theta"] ** (torch.arange(rotary_pairs) / rotary_pairs)
        axes[:rotary_pairs] = torch.arange(3).repeat_interleave(torch.tensor(sections))
        self._rates = rates.repeat(2).to(place)
        self._axes = axes.repeat(2).to(place)
        # Attention pairs channels that are half a head apart. This order of queries and keys puts the pairs there.
        paired = torch.arange(2 * rotary_pairs).view(2, -1)
        unrotated = torch.arange(2 * rotary_pairs, width).view(2, -1)
        self.order = torch.cat([paired, unrotated], 1).flatten().to(place)


class GlmDecoder(Decoder):
    """Owns the layers' weights. The ar stage's engine thread runs it.

    Each branch's output is normalised before it is added.
    """

    def __init__(self, weights: Weights, config: Any) -> None:
        self.device = weights.device
        self.width = config.hidden_size
        self._eps = config.rms_norm_eps
        self.heads = Heads(config.num_attention_heads, config.num_key_value_heads, head_width(config), None, None, 0)
        rotary = _PartialRotary(config, self.heads.width, self.device.place)
        self.rotary = rotary
        self.layers: list[Any] = [
            self._layer(weights / "layers" / at, config, rotary.order) for at in range(config.num_hidden_layers)
        ]
        self.norm = weights.take("norm.weight", self.width), self._eps

    def run_layer(
        self, index: int, x: Tensor, rope: Tensor, cache: list[Tensor], layout: Layout, normed: Tensor | None = None
    ) -> None:
        ops = self.device.ops
        layer = self.layers[index]
        mixed = ops.attention(ops.linear(x, layer.qkv), self.heads, rope, cache[index], layout)
        x.addcmul_(ops.normalise(ops.linear(mixed, layer.out), self._eps), layer.gains[0])
        inner = ops.linear(x, layer.up, "swiglu")
        x.addcmul_(ops.normalise(ops.linear(inner, layer.down), self._eps), layer.gains[1])

    def _layer(self, weights: Weights, config: Any, order: Tensor) -> _Layer:
        width = self.width
        heads = self.heads
        inner = config.intermediate_size
        attention = weights / "self_attn"

        def joined(kind: str, *shape: int) -> Tensor:
            counts = {"q": heads.count, "k": heads.kv_count, "v": heads.kv_count}
            q, k, v = (attention.take(f"{name}_proj.{kind}", n * heads.width, *shape) for name, n in counts.items())
            return torch.cat([torch.cat([q, k]).unflatten(0, (-1, heads.width))[:, order].flatten(0, 1), v])

        def gain(name: str) -> Tensor:
            return weights.take(f"{name}_layernorm.weight", width)

        bias = joined("bias") if config.attention_bias else None
        up = weights.take("mlp.gate_up_proj.weight", 2 * inner, width).view(2, inner, width).transpose(0, 1)
        return _Layer(
            weights.linear(joined("weight", width), bias, (gain("input"), self._eps)),
            weights.linear(attention.take("o_proj.weight", width, heads.count * heads.width)),
            weights.linear(up.flatten(0, 1), norm=(gain("post_attention"), self._eps)),
            weights.linear(weights.take("mlp.down_proj.weight", width, inner)),
            torch.stack([gain("post_self_attn"), gain("post_mlp")]),
        )


def picture_model(weights: Weights, config: Any) -> Model:
    """It reads the whole vocabulary, and writes only ids of the codebook."""
    text = config.text_config
    inner = weights / "model.language_model"
    decoder = GlmDecoder(inner, text)
    table = inner.take("embed_tokens.weight", text.vocab_size, text.hidden_size)
    head = weights.take("lm_head.weight", text.vision_vocab_size, text.hidden_size)
    bans = weights.device.zeros(len(head), dtype=torch.int8)
    bans[config.vq_config.num_embeddings :] = NEVER
    return Model(decoder, table, weights.linear(head, norm=decoder.norm), bans)
