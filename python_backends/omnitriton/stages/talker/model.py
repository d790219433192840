"""The talker that Qwen3-Omni and Qwen3-TTS share: a decoder samples a frame's first code, a predictor the rest."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.engine.generation import NEVER, STOP_TOKEN
from omnitriton.layers.code_predictor import CodePredictor
from omnitriton.layers.decoder import Decoder, DecoderVariant
from omnitriton.layers.weights import Weights
from omnitriton.stages.talker.frame_model import FrameModel

CONTROL_IDS = 1024  # the end of the talker's vocabulary is speakers and markers, not codes


class Projection:
    """From a text model's width to the talker's."""

    def __init__(self, weights: Weights, source: int, inner: int, width: int) -> None:
        self._first = weights.take("linear_fc1.weight", inner, source), weights.take("linear_fc1.bias", inner)
        self._second = weights.take("linear_fc2.weight", width, inner), weights.take("linear_fc2.bias", width)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([F.linear(F.silu(F.linear(part, *self._first)), *self._second) for part in x.split(16384)])


class TalkerModel(FrameModel):
    """Owns the decoder and the code predictor. The talker's engine thread runs it.

    `words` are the text embeddings at the talker's width. `talker` is its config, and `body` that of its decoder.
    """

    injection_depth = 1

    def __init__(self, weights: Weights, talker: Any, body: Any, variant: DecoderVariant, words: Tensor) -> None:
        groups = talker.num_code_groups
        width = body.hidden_size
        own = weights / "code_predictor"
        tables = [
            weights.take("model.codec_embedding.weight", body.vocab_size, width),
            *own.stack("model.codec_embedding.{}.weight", groups - 1, talker.code_predictor_config.vocab_size, width),
        ]
        self.stop_code = talker.codec_eos_token_id
        bans = torch.zeros(body.vocab_size, dtype=torch.int8)
        bans[-CONTROL_IDS:] = NEVER
        bans[self.stop_code] = STOP_TOKEN
        decoder = Decoder(weights / "model", body, variant)
        head = weights.linear(weights.take("codec_head.weight", body.vocab_size, width), norm=decoder.norm)
        super().__init__(decoder, tables, words, head, bans)
        self._predictor = _predictor(own, talker.code_predictor_config, self.tables, decoder)

    def allocate(self, slots: int) -> None:
        super().allocate(slots)
        self._predictor.allocate(slots)

    def sample_step(self, hidden: Tensor, sampler_rows: Tensor, out: Tensor) -> None:
        self.sample(hidden, sampler_rows, out)
        self._predictor(hidden, sampler_rows[:, 1], out, self.nearly_done)


def _predictor(weights: Weights, config: Any, tables: list[Tensor], talker: Decoder) -> CodePredictor:
    """`tables` are at the talker's width."""
    decoder = Decoder(weights.unsplit() / "model", config, DecoderVariant())
    width = config.hidden_size
    saved = weights.stack("lm_head.{}.weight", len(tables) - 1, config.vocab_size, width)
    heads = [weights.linear(head, norm=decoder.norm) for head in saved]
    if width == talker.width:
        return CodePredictor(decoder, tables, heads, talker.final_norm)
    own = weights / "small_to_mtp_projection"
    narrowing = own.take("weight", width, talker.width), own.take("bias", width)
    state = partial(weights.device.ops.linear, layer=weights.linear(*narrowing, norm=talker.norm))
    return CodePredictor(decoder, [F.linear(table, *narrowing) for table in tables], heads, state)
