"""The transformer's two sets of weights, and a pass in which each row takes those of its kind."""

from typing import NamedTuple

import torch
from torch import Tensor

from omnitriton.families.bagel.config import Config
from omnitriton.kernels.operands import Linear
from omnitriton.kernels.packing import JointHeads, Packing
from omnitriton.layers.decoder import Decoder, DecoderVariant
from omnitriton.layers.joint_dit import Member, pack
from omnitriton.layers.weights import Weights

MODEL = "language_model.model"
TABLE = f"{MODEL}.embed_tokens.weight"
VARIANT = DecoderVariant(qkv_bias=True)
OF_GENERATION = {
    f"{name}.": f"{name}_moe_gen."
    for name in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm", "mlp", "layernorm", "model.norm")
}
MARK_ROWS = 2  # of a picture: one before its latents, and one after


class Words(NamedTuple):
    table: Tensor
    head: Linear


def understanding_decoder(weights: Weights, config: Config) -> Decoder:
    return Decoder(weights / MODEL, config.llm.decoder, VARIANT)


def generation_decoder(weights: Weights, config: Config) -> Decoder:
    return Decoder(weights.spelt(OF_GENERATION) / MODEL, config.llm.decoder, VARIANT)


def words(weights: Weights, config: Config) -> Words:
    llm = config.llm
    norm = weights.take(f"{MODEL}.norm.weight", llm.hidden_size), llm.rms_norm_eps
    head = (weights / "language_model.lm_head").affine(llm.vocab_size, llm.hidden_size, bias=False, norm=norm)
    return Words(weights.kept(weights.take(TABLE, llm.vocab_size, llm.hidden_size)), head)


def token_vectors(weights: Weights, config: Config, tokens: list[int]) -> Tensor:
    """For a stage that needs no other row of the table."""
    shape = config.llm.vocab_size, config.llm.hidden_size
    return torch.cat([weights.take(TABLE, *shape, part=(slice(token, token + 1),)) for token in tokens])


class Context(NamedTuple):
    """What a picture's rows follow."""

    entries: list[Tensor]  # for each layer: [tokens, 2, KV heads, width]. Empty if there are no tokens
    position: float  # the one rotary position that all its rows have


class MixtureOfTransformers:
    """A picture's marks take the weights for understanding, and its latents those for generation.

    They all attend to each other and to their context. It owns no state, and its stage's engine thread runs it.
    """

    def __init__(self, understanding: Decoder, generation: Decoder) -> None:
        heads = generation.heads
        self._decoders = understanding, generation
        self._device = generation.device
        self._ops = self._device.ops.for_joint_attention(self._device.dtype, heads.width)
        self._heads = JointHeads(heads.count, heads.width, heads.eps, False, True, heads.count // heads.kv_count)
        self._layers = list(zip(understanding.layers, generation.layers, strict=True))
        self._gains = [torch.stack([each.heads.gains for each in pair]) for pair in self._layers]  # type: ignore[misc]

    def pack(self, contexts: list[Context], latents: list[int]) -> Packing:
        """For pictures of that many tokens. Every picture's marks come first, and then every one's latents."""
        members = []
        for (entries, position), count in zip(contexts, latents, strict=True):
            factors = self._decoders[1].rotary(self._device.zeros(1, 3, dtype=torch.float32) + position)
            rope = factors[..., self._heads.width // 2 :].expand(MARK_ROWS + count, -1, -1)
            groups = torch.zeros(len(rope), dtype=torch.int32)
            members.append(Member(rope[:MARK_ROWS], rope[MARK_ROWS:], groups, entries))
        return pack(members)

    def __call__(self, x: Tensor, packing: Packing, kept: list[Tensor] | None = None) -> Tensor:
        """Overwrites `x`, and gives its latents' rows before the final norm. `kept` gets each layer's new entries."""
        heads = self._heads
        kinds = slice(packing.text_rows), slice(packing.text_rows, len(x))
        qkv = x.new_empty(packing.sequences[-1].memory.stop, heads.row_width)
        entries = qkv[:, heads.count * heads.width :].unflatten(1, (2, heads.kv_count, heads.width))
        memories = [entries[rows.memory.start : rows.memory.stop] for rows in packing.sequences if rows.memory]
        for index, layers in enumerate(self._layers):
            normed = self._device.ops.normalise(x, heads.eps)
            for layer, rows in zip(layers, kinds, strict=True):
                assert layer.qkv.bias is not None
                torch.addmm(layer.qkv.bias, normed[rows], layer.qkv.weight.T, out=qkv[rows])
            self._ops.qk_norm_rope(qkv, self._gains[index], heads, packing)
            for place, memory in zip(memories, packing.memories, strict=True):
                place.copy_(memory[index])
            mixed = self._ops.joint_attention(qkv, heads, packing)
            if kept is not None:
                kept.append(entries[: len(x)].clone())
            for decoder, layer, rows in zip(self._decoders, layers, kinds, strict=True):
                decoder.finish_layer(layer, x[rows], mixed[rows])
        return x[kinds[1]]
