"""The language model. In some layers, picture tokens take an MLP of their own."""

import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omnitriton.engine.model import Model
from omnitriton.families.mammoth.config import Config
from omnitriton.kernels.operands import Linear
from omnitriton.layers import dense
from omnitriton.layers.decoder import Decoder, DecoderVariant, other_mlp
from omnitriton.layers.weights import Weights
from omnitriton.ops.plain import PlainOps
from omnitriton.stages.thinker.worker import language_model

PREFIX = "llm_model.model.language_model"


def understanding(weights: Weights, config: Config) -> Model:
    """Qwen's own, with no stop tokens yet."""
    qwen3 = config.on_qwen3
    variant = DecoderVariant(head_norms=qwen3, qkv_bias=not qwen3, rotary_blocks=not qwen3)
    renamed = weights.renamed("model", PREFIX).spelt({"lm_head": "llm_model.lm_head"})
    model = language_model(renamed, config.llm_config.text_config, variant, set())
    model.injection_depth = 1 + qwen3 * len(config.llm_config.vision_config.deepstack_visual_indexes)
    return model


class PictureWeights(NamedTuple):
    """Its tokens count from the first picture token."""

    mlps: dict[int, tuple[Linear, Linear]]  # by layer
    table: Tensor
    head: Tensor


def picture_weights(weights: Weights, config: Config) -> PictureWeights:
    llm = config.llm_config
    own = weights / PREFIX
    shape = llm.gen_vocab_size, llm.text_config.hidden_size
    mlps = {at: other_mlp(own / "layers" / at, "gen_mlp", llm.text_config) for at in llm.expert_layers}
    head = weights.take("llm_model.gen_head.weight", *shape)
    return PictureWeights(mlps, own.take("gen_embed_tokens.weight", *shape), head)


class Backbone:
    """Owns the weights for picture tokens, and runs sequences that have both kinds, whole and with no cache."""

    def __init__(self, config: Config, words: Model, pictures: PictureWeights) -> None:
        self.picture_decoder: Decoder = copy.copy(words.decoder)
        self.picture_decoder.layers = [
            replace(layer, mlp=pictures.mlps.get(at, layer.mlp)) for at, layer in enumerate(words.decoder.layers)
        ]
        self._config = config
        self._words = words.table
        self._pictures = pictures
        # Rows come in any number, and must not wait for a kernel to be compiled.
        self._decoder = copy.copy(words.decoder)
        self._decoder.device = replace(words.device, ops=PlainOps())

    def entries(self, sequences: list[list[int]]) -> list[Tensor]:
        """Each layer's keys and values for the sequences' tokens, end to end."""
        kept: list[Tensor] = []
        self._run(sequences, kept, set())
        return kept

    def states(self, tokens: list[int]) -> Tensor:
        """What the DiT's condition is made from: [tokens, width]."""
        depths = range(len(self._decoder.layers) + 1)
        wanted = [depths[at] for at in self._config.condition_layers]
        states = self._run([tokens], None, set(wanted))
        mean = torch.stack([states[depth] for depth in wanted]).mean(0)
        return mean if self._config.on_qwen3 else self._decoder.final_norm(mean)

    def _run(self, sequences: list[list[int]], kept: list[Tensor] | None, depths: set[int]) -> dict[int, Tensor]:
        """The hidden states after each of these numbers of layers."""
        decoder = self._decoder
        place = decoder.device.place
        ids = torch.tensor([token for tokens in sequences for token in tokens])
        first = self._config.llm_config.first_picture_token
        word_rows, picture_rows = (kind.nonzero()[:, 0].to(place) for kind in (ids < first, ids >= first))
        ids = ids.to(place)
        x = decoder.device.empty(len(ids), decoder.width)
        x[word_rows] = self._words[ids[word_rows]]
        x[picture_rows] = self._pictures.table[ids[picture_rows] - first]
        states = {0: x.clone()}

        def finish(index: int, mixed: Tensor) -> None:
            if index not in self._pictures.mlps:
                decoder.finish_layer(decoder.layers[index], x, mixed)
            else:
                for rows, kind in (word_rows, decoder), (picture_rows, self.picture_decoder):
                    own = x[rows]
                    decoder.finish_layer(kind.layers[index], own, mixed[rows])
                    x[rows] = own
            if index + 1 in depths:
                states[index + 1] = x.clone()

        no_past = decoder.new_cache(0)
        members = [dense.Member(no_past, dense.causal_stretches(len(tokens))) for tokens in sequences]
        positions = np.concatenate([np.arange(len(tokens), dtype=np.float32) for tokens in sequences])
        dense.run_layers(decoder, x, positions[:, None].repeat(3, 1), members, kept, finish)
        return states
