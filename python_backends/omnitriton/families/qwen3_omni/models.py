"""Qwen3-Omni's thinker, talker and codec, from the tensor names of the published checkpoint."""

import math
from typing import Any

from torch import Tensor

from omnitriton.engine.model import Model
from omnitriton.families.talker_model import Projection, TalkerModel
from omnitriton.families.thinker import language_model
from omnitriton.layers.decoder import Decoder, Variant
from omnitriton.layers.vocoder import Vocoder
from omnitriton.layers.weights import Weights


def thinker_model(weights: Weights, config: Any) -> Model:
    tap = config.talker_config.accept_hidden_layer if config.enable_audio_output else None
    return language_model(
        weights / "thinker", config.thinker_config.text_config, Variant(), {config.im_end_token_id}, tap
    )


class OmniTalkerModel(TalkerModel):
    def __init__(self, weights: Weights, config: Any) -> None:
        own, talker, thinker = weights / "talker", config.talker_config, config.thinker_config.text_config
        widths = talker.thinker_hidden_size, talker.text_config.intermediate_size, talker.text_config.hidden_size
        self.hidden_projection = Projection(own / "hidden_projection", *widths)
        words = weights.take("thinker.model.embed_tokens.weight", thinker.vocab_size, thinker.hidden_size)
        words = Projection(own / "text_projection", *widths)(words)
        super().__init__(own, talker, talker.text_config, Variant(shared_expert=True), words)


class Code2Wav:
    def __init__(self, weights: Weights, config: Any, slots: int) -> None:
        weights, config = weights / "code2wav", config.code2wav_config
        self.groups, self.codebook = config.num_quantizers, config.codebook_size
        self.samples_per_frame = math.prod([*config.upsample_rates, *config.upsampling_ratios])
        variant = Variant(head_norms=False, layer_scales=True, window=config.sliding_window)
        self.transformer = Decoder(weights / "pre_transformer", config, variant)
        self.vocoder = Vocoder(weights, config, config.hidden_size, slots, trimmed=True)
        table = weights.take("code_embedding.weight", self.groups * self.codebook, config.hidden_size)
        self.table = table / self.groups  # a frame is the mean of its codes' vectors

    def inputs(self, vectors: Tensor, frames: Tensor) -> Tensor:
        return vectors

    def latents(self, hidden: Tensor) -> Tensor:
        return self.transformer.final_norm(hidden)
