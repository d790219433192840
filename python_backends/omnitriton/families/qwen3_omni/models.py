"""Qwen3-Omni's thinker, talker and codec, from the tensor names of the published checkpoint."""

import math
from typing import Any

from torch import Tensor

from omnitriton.engine.codec_runner import Codec
from omnitriton.engine.model import Model
from omnitriton.layers.decoder import Decoder, DecoderVariant
from omnitriton.layers.vocoder import Vocoder
from omnitriton.layers.weights import Weights
from omnitriton.stages.talker.model import Projection, TalkerModel
from omnitriton.stages.thinker.worker import language_model


def _projection(weights: Weights, name: str, talker: Any) -> Projection:
    widths = talker.thinker_hidden_size, talker.text_config.intermediate_size, talker.text_config.hidden_size
    return Projection(weights / "talker" / name, *widths)


class OmniThinkerModel(Model):
    """It brings its states of media to the talker's width itself, which halves what is passed on."""

    def __init__(self, weights: Weights, config: Any) -> None:
        thinker = config.thinker_config
        plain = language_model(weights / "thinker", thinker.text_config, DecoderVariant(), {config.im_end_token_id})
        super().__init__(plain.decoder, plain.table, plain.head, plain.bans)
        self.injection_depth = 1 + len(thinker.vision_config.deepstack_visual_indexes)
        if config.enable_audio_output:
            self.tap = config.talker_config.accept_hidden_layer
            self._projection = _projection(weights, "hidden_projection", config.talker_config)

    def tap_output(self, hidden: Tensor) -> Tensor:
        return self._projection(hidden)


class OmniTalkerModel(TalkerModel):
    def __init__(self, weights: Weights, config: Any) -> None:
        talker = config.talker_config
        thinker = config.thinker_config.text_config
        words = weights.take("thinker.model.embed_tokens.weight", thinker.vocab_size, thinker.hidden_size)
        words = _projection(weights, "text_projection", talker)(words)
        super().__init__(weights / "talker", talker, talker.text_config, DecoderVariant(shared_expert=True), words)


class Code2Wav(Codec):
    def __init__(self, weights: Weights, config: Any, slots: int) -> None:
        weights = weights / "code2wav"
        config = config.code2wav_config
        self.device = weights.device
        self.groups = config.num_quantizers
        self.codebook = config.codebook_size
        self.samples_per_frame = math.prod([*config.upsample_rates, *config.upsampling_ratios])
        variant = DecoderVariant(head_norms=False, layer_scales=True, window=config.sliding_window)
        self.transformer = Decoder(weights / "pre_transformer", config, variant)
        self._final_norm = self.transformer.final_norm
        self.vocoder = Vocoder(weights, config, config.hidden_size, slots, trimmed=True)
        self.skip = self.vocoder.skip
        table = weights.take("code_embedding.weight", self.groups * self.codebook, config.hidden_size)
        self.table = table / self.groups  # a frame is the mean of its codes' vectors

    def embed(self, codes: Tensor, frames: Tensor) -> Tensor:
        return self.device.ops.embed(codes, self.table)

    def synthesise(self, hidden: Tensor, codes: Tensor, frames: Tensor) -> Tensor:
        return self.vocoder(self._final_norm(hidden), frames)
