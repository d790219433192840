"""Qwen3-Omni's thinker, talker and codec, from the tensor names of the published checkpoint."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.engine.generation import NEVER, STOP_TOKEN
from omnitriton.engine.model import Model
from omnitriton.families.thinker import language_model
from omnitriton.layers.decoder import Decoder, Variant
from omnitriton.layers.predictor import CodePredictor
from omnitriton.layers.vocoder import Vocoder
from omnitriton.layers.weights import Weights

CONTROL_IDS = 1024  # the end of the talker's vocabulary is speakers and markers, not codes


def thinker_model(weights: Weights, config: Any) -> Model:
    tap = config.talker_config.accept_hidden_layer if config.enable_audio_output else None
    return language_model(
        weights / "thinker", config.thinker_config.text_config, Variant(), {config.im_end_token_id}, tap
    )


class Projection:
    """From the thinker's width to the talker's."""

    def __init__(self, weights: Weights, config: Any) -> None:
        source, inner, width = (
            config.thinker_hidden_size,
            config.text_config.intermediate_size,
            config.text_config.hidden_size,
        )
        self._first = weights.take("linear_fc1.weight", inner, source), weights.take("linear_fc1.bias", inner)
        self._second = weights.take("linear_fc2.weight", width, inner), weights.take("linear_fc2.bias", width)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([F.linear(F.silu(F.linear(part, *self._first)), *self._second) for part in x.split(16384)])


class TalkerModel(Model):
    """A row of input is a frame's codes and one text token, as ids into one table; a sample is a whole frame.

    The table holds each group's code embeddings, then the thinker's token embeddings, already projected.
    """

    samplers = 2

    def __init__(self, weights: Weights, config: Any) -> None:
        own, talker, text = weights / "talker", config.talker_config, config.talker_config.text_config
        groups, width, thinker = talker.num_code_groups, text.hidden_size, config.thinker_config.text_config
        self._predictor = CodePredictor(own / "code_predictor", talker.code_predictor_config, groups)
        self.hidden_projection = Projection(own / "hidden_projection", talker)
        words = weights.take("thinker.model.embed_tokens.weight", thinker.vocab_size, thinker.hidden_size)
        tables = [
            own.take("model.codec_embedding.weight", text.vocab_size, width),
            *own.stack("code_predictor.model.codec_embedding.{}.weight", groups - 1, self._predictor.vocabulary, width),
            Projection(own / "text_projection", talker)(words),
        ]
        sizes = [len(table) for table in tables]
        self.offsets, self.parts, self.outputs = [sum(sizes[:at]) for at in range(groups + 1)], groups + 1, groups
        bans = torch.zeros(text.vocab_size, dtype=torch.int8)
        bans[-CONTROL_IDS:], bans[talker.codec_eos_token_id] = NEVER, STOP_TOKEN
        decoder = Decoder(own / "model", text, Variant(shared_expert=True))
        head = own.linear(own.take("codec_head.weight", text.vocab_size, width), norm=decoder.norm)
        super().__init__(decoder, torch.cat(tables), head, bans.to(weights.device.place))
        self._code_tables = list(self.table.split(sizes)[:groups])

    def allocate(self, slots: int) -> None:
        super().allocate(slots)
        self._predictor.allocate(slots)

    def draw(self, hidden: Tensor, draws: Tensor, out: Tensor) -> None:
        super().draw(hidden, draws, out)
        self._predictor(self.decoder.final_norm(hidden), self._code_tables, draws[:, 1], out)


class Code2Wav:
    def __init__(self, weights: Weights, config: Any, slots: int) -> None:
        weights, config = weights / "code2wav", config.code2wav_config
        self.groups, self.codebook, self._ops = config.num_quantizers, config.codebook_size, weights.device.ops
        self.samples_per_frame = math.prod([*config.upsample_rates, *config.upsampling_ratios])
        variant = Variant(head_norms=False, layer_scales=True, window=config.sliding_window)
        self.transformer = Decoder(weights / "pre_transformer", config, variant)
        self.vocoder = Vocoder(weights, config, config.hidden_size, slots, trimmed=True)
        table = weights.take("code_embedding.weight", self.groups * self.codebook, config.hidden_size)
        self._table = table / self.groups  # a frame is the mean of its codes' vectors
        self._offsets = torch.arange(self.groups, dtype=torch.int32, device=table.device) * self.codebook

    def embed(self, codes: Tensor) -> Tensor:
        return self._ops.embed(codes + self._offsets, self._table)

    def latents(self, hidden: Tensor) -> Tensor:
        return self.transformer.final_norm(hidden)
