"""Qwen3-TTS's talker and codec, from the tensor names of the published checkpoints."""

import math

import torch
from torch import Tensor

from omnitriton.engine.codec_runner import Codec
from omnitriton.families.qwen3_tts.config import CodecDecoder, Talker
from omnitriton.layers.decoder import Decoder, DecoderVariant
from omnitriton.layers.streaming_convs import DILATIONS
from omnitriton.layers.vocoder import Vocoder
from omnitriton.layers.weights import Weights
from omnitriton.stages.talker.model import Projection, TalkerModel


def talker_model(weights: Weights, config: Talker) -> TalkerModel:
    weights = weights / "talker"
    source = config.text_hidden_size
    project = Projection(weights / "text_projection", source, source, config.hidden_size)
    words = project(weights.take("model.text_embedding.weight", config.text_vocab_size, source))
    return TalkerModel(weights, config, config, DecoderVariant(), words)


class Code2Wav(Codec):
    def __init__(self, weights: Weights, config: CodecDecoder, slots: int) -> None:
        weights = weights / "decoder"
        width = config.hidden_size
        latent = config.latent_dim
        self.groups = config.num_quantizers
        self.codebook = config.codebook_size
        self.device = weights.device
        self.samples_per_frame = math.prod([*config.upsample_rates, *config.upsampling_ratios])
        own = weights / "pre_transformer"
        variant = DecoderVariant(head_norms=False, layer_scales=True, window=config.sliding_window)
        self.transformer = Decoder(own, config, variant)
        self.vocoder = Vocoder(weights, config, latent, slots, trimmed=False)
        quantizers = {"rvq_first": 1, "rvq_rest": self.groups - 1}
        self.table = torch.cat([_codebooks(weights / "quantizer" / name, n, config) for name, n in quantizers.items()])
        self._pre_conv = self.vocoder.causal(weights / "pre_conv", config.codebook_dim, latent, 3)
        self._into = own.linear(own.take("input_proj.weight", width, latent), own.take("input_proj.bias", width))
        out_of = own.take("output_proj.weight", latent, width), own.take("output_proj.bias", latent)
        self._out_of = own.linear(*out_of, norm=self.transformer.norm)

    def embed(self, codes: Tensor, frames: Tensor) -> Tensor:
        ops = self.device.ops
        return ops.linear(ops.conv(ops.embed(codes, self.table), self._pre_conv, frames), self._into)

    def synthesise(self, hidden: Tensor, codes: Tensor, frames: Tensor) -> Tensor:
        return self.vocoder(self.device.ops.linear(hidden, self._out_of), frames)


def vocoder_receptive_field(config: CodecDecoder) -> int:
    """How many earlier frames reach a frame's samples through the vocoder, counted from its last layer to its first."""
    history = 6  # of a convolution with seven taps
    rows = history
    for stride in reversed(config.upsample_rates):
        rows = math.ceil((rows + history * sum(DILATIONS)) / stride) + 1
    rows += history
    for stride in reversed(config.upsampling_ratios):
        rows = math.ceil((rows + history) / stride)
    return rows


def _codebooks(weights: Weights, count: int, config: CodecDecoder) -> Tensor:
    """Each code's vector, already through the output projection."""
    size = config.codebook_size
    width = config.codebook_dim
    weights.take("input_proj.weight", width // 2, width, 1)  # only training uses it
    sums = weights.stack("vq.layers.{}._codebook.embedding_sum", count, size, width // 2)
    usage = weights.stack("vq.layers.{}._codebook.cluster_usage", count, size).clamp(min=1e-5)
    return (sums / usage[..., None]).flatten(0, 1) @ weights.take("output_proj.weight", width, width // 2, 1)[..., 0].T
