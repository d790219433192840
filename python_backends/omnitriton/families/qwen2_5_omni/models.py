"""Qwen2.5-Omni's thinker and talker, from the tensor names of the published checkpoints.

The talker's input is one projection of a sum: a code's embedding, and a text token's with the thinker's last hidden
state for it. So the codes are projected once, at load, and the thinker projects its part before it sends it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.engine.generation import NEVER, STOP_TOKEN
from omnitriton.engine.model import Model
from omnitriton.engine.sequence import Row
from omnitriton.families.qwen2_5_omni.files import END_OF_TURN
from omnitriton.layers.decoder import Decoder, DecoderVariant
from omnitriton.layers.mel_dit import Affine, affine
from omnitriton.layers.weights import Weights
from omnitriton.stages.thinker.worker import language_model

VARIANT = DecoderVariant(head_norms=False, qkv_bias=True, rotary_blocks=True)


def _projection(weights: Weights, talker: Any) -> Affine:
    return affine(weights / "talker.thinker_to_talker_proj", talker.hidden_size, talker.embedding_size)


class ThinkerModel(Model):
    injection_depth = 1

    def __init__(self, weights: Weights, config: Any) -> None:
        text = config.thinker_config.text_config
        text.tie_word_embeddings = getattr(config.thinker_config, "tie_word_embeddings", False)  # the one that counts
        plain = language_model(weights / "thinker", text, VARIANT, {END_OF_TURN})
        super().__init__(plain.decoder, plain.table, plain.head, plain.bans)
        if config.enable_audio_output:
            self.state_width = config.talker_config.hidden_size
            self._projection = weights.linear(*_projection(weights, config.talker_config))

    def state(self, ids: Tensor, hidden: Tensor) -> Tensor:
        """Media have no token, and so no embedding here."""
        ops = self.device.ops
        return ops.linear(self.decoder.final_norm(hidden) + ops.embed(ids, self.table), self._projection)


class TalkerModel(Model):
    """A row is the mark of a vector from the thinker, and a code."""

    parts = 2
    takes_vectors = True

    def __init__(self, weights: Weights, config: Any) -> None:
        own = weights / "talker"
        talker = config.talker_config
        self._text = config.thinker_config.text_config
        self._projection = _projection(weights, talker)
        decoder = Decoder(own / "model", talker, VARIANT)
        codes = own.take("model.embed_tokens.weight", talker.vocab_size, talker.embedding_size)
        head = own.linear(own.take("codec_head.weight", talker.vocab_size, talker.hidden_size), norm=decoder.norm)
        bans = torch.zeros(talker.vocab_size, dtype=torch.int8)
        bans[config.token2wav_config.dit_config.num_embeds + 1 :] = NEVER
        bans[[talker.tts_codec_pad_token_id, talker.tts_codec_end_token_id]] = STOP_TOKEN
        super().__init__(decoder, F.linear(codes, self._projection[0]), head, bans.to(weights.device.place))

    def markers(self, weights: Weights, tokens: list[int]) -> Tensor:
        """The vectors of text tokens that the thinker never reads."""
        words = weights.take("thinker.model.embed_tokens.weight", self._text.vocab_size, self._text.hidden_size)
        return F.linear(words[tokens], *self._projection)

    def next_row(self, conditioning: int, sample: list[int]) -> Row:
        return (-1 - conditioning, *sample)
