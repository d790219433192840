"""The talker that Qwen3-Omni and Qwen3-TTS share: a decoder samples a frame's first code, a predictor the rest."""

from operator import add
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.engine.generation import NEVER, STOP_TOKEN
from omnitriton.engine.model import Model
from omnitriton.engine.sequence import Row
from omnitriton.layers.code_predictor import CodePredictor
from omnitriton.layers.decoder import Decoder, DecoderVariant
from omnitriton.layers.weights import Weights

CONTROL_IDS = 1024  # the end of the talker's vocabulary is speakers and markers, not codes


class Projection:
    """From a text model's width to the talker's."""

    def __init__(self, weights: Weights, source: int, inner: int, width: int) -> None:
        self._first = weights.take("linear_fc1.weight", inner, source), weights.take("linear_fc1.bias", inner)
        self._second = weights.take("linear_fc2.weight", width, inner), weights.take("linear_fc2.bias", width)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([F.linear(F.silu(F.linear(part, *self._first)), *self._second) for part in x.split(16384)])


class TalkerModel(Model):
    """Owns the decoder and the code predictor. The talker's engine thread runs it.

    A row of input is a text token and a frame's codes, as ids into one table; a sample is a whole frame.

    The table holds each group's code embeddings and then `words`, the text embeddings at the talker's width. `talker`
    is the talker's config, and `body` that of its decoder.
    """

    samplers = 2
    injection_depth = 1

    def __init__(self, weights: Weights, talker: Any, body: Any, variant: DecoderVariant, words: Tensor) -> None:
        groups = talker.num_code_groups
        width = body.hidden_size
        own = weights / "code_predictor"
        tables = [
            weights.take("model.codec_embedding.weight", body.vocab_size, width),
            *own.stack("model.codec_embedding.{}.weight", groups - 1, talker.code_predictor_config.vocab_size, width),
        ]
        sizes = [len(table) for table in tables]
        self._offsets = [sum(sizes[:at]) for at in range(groups)]
        self._words_at = sum(sizes)
        self.parts = groups + 1
        self.outputs = groups
        self.stop_code = talker.codec_eos_token_id
        bans = torch.zeros(body.vocab_size, dtype=torch.int8)
        bans[-CONTROL_IDS:] = NEVER
        bans[self.stop_code] = STOP_TOKEN
        decoder = Decoder(weights / "model", body, variant)
        head = weights.linear(weights.take("codec_head.weight", body.vocab_size, width), norm=decoder.norm)
        super().__init__(decoder, torch.cat([*tables, words]), head, bans.to(weights.device.place))
        *tables, self.words = self.table.split([*sizes, len(words)])
        self._predictor = CodePredictor(own, talker.code_predictor_config, tables, decoder)

    def row(self, token: int, *codes: int) -> Row:
        return (token + self._words_at, *map(add, codes, self._offsets), *[-1] * (self.outputs - len(codes)))

    def text_rows(self, tokens: list[int]) -> list[Row]:
        """`row` for each token, several times as fast."""
        no_codes = (-1,) * self.outputs
        return [(token + self._words_at, *no_codes) for token in tokens]

    def next_row(self, conditioning: int, sample: list[int]) -> Row:
        codes = map(add, sample, self._offsets) if any(sample) else self._offsets  # a sample in flight is all zeros
        return (conditioning + self._words_at, *codes)

    def stand_in_row(self, mark: int) -> Row:
        """For a position whose input is injected."""
        return (-1 - mark,) * self.parts

    def allocate(self, slots: int) -> None:
        super().allocate(slots)
        self._predictor.allocate(slots)

    def sample_step(self, hidden: Tensor, sampler_rows: Tensor, out: Tensor) -> None:
        self.sample(hidden, sampler_rows, out)
        self._predictor(hidden, sampler_rows[:, 1], out, self.nearly_done)
