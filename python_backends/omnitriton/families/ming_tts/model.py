"""Ming-omni-tts's talker, from the tensor names of the published checkpoints."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from omnitriton.families.ming_tts.config import SPEAKER_WIDTH, BailingMoe, Blocks, Config
from omnitriton.kernels.operands import Layout
from omnitriton.layers.decoder import Decoder, DecoderVariant
from omnitriton.layers.decoder_config import SavedDecoder
from omnitriton.layers.timesteps import embed_times
from omnitriton.layers.uncached import ShortTransformer
from omnitriton.layers.weights import Weights
from omnitriton.stages.talker.latent_model import LatentModel

GUIDANCE = 2.0
GRID = (0, 2, 4, 6, 8, 12, 16, 20, 24, 28, 32)  # the makers' ten steps, before the cosine schedule
TIME_FEATURES = 256
BAILING_SPELLINGS = {
    "embed_tokens": "word_embeddings",
    "self_attn.qkv_proj": "attention.query_key_value",
    "self_attn.o_proj": "attention.dense",
    "self_attn.": "attention.",
    "shared_expert.": "shared_experts.",
}
BLOCK_SPELLINGS = {
    "layers.": "blocks.",
    **{f"self_attn.{name}_proj": f"attn.to_{name}" for name in "qkv"},
    "self_attn.o_proj": "attn.to_out.0",
    "mlp.up_proj": "mlp.ff.0.0",
    "mlp.down_proj": "mlp.ff.2",
    "input_layernorm": "norm1",
    "post_attention_layernorm": "norm2",
    ".norm.": ".final_layer.norm_final.",
}


class Names(NamedTuple):
    """Where a checkpoint keeps each part."""

    language_model: str = "model.model"
    aggregator: str = "linear_proj_audio"
    flow: str = "flowloss.cfm.model"


class TalkerModel(LatentModel):
    """Owns the weights. The talker's engine thread runs it. A speaker's vector is injected."""

    injection_depth = 1

    def __init__(self, weights: Weights, config: Config, names: Names = Names()) -> None:  # noqa: B008
        width = config.llm_config.hidden_size
        channels = config.audio_tokenizer_config.enc_kwargs.latent_dim
        dit = config.ditar_config
        decoder, words = _language_model(weights / names.language_model, config.llm_config)
        stop_head = (weights / "stop_head").affine(2, width, norm=decoder.norm)
        super().__init__(decoder, words, stop_head, dit.patch_size, channels, dit.history)
        self.speaker_head = weights.take("spk_head.weight", width, SPEAKER_WIDTH), weights.take("spk_head.bias", width)
        self._aggregator = _Aggregator(weights / names.aggregator, config)
        self._flow = _Flow(weights / names.flow, config, decoder)

    def forward(self, ids: Tensor, layers: Callable[[Tensor], Tensor], rope: Tensor, layout: Layout) -> Tensor:
        words = self.device.ops.embed(ids[:, :1], self.table)
        return layers(torch.where(self.is_patch(ids), self._aggregator(self.patches(ids)), words))

    def solve(self, hidden: Tensor, history: Tensor, noise: Tensor) -> Tensor:
        return self._flow(hidden, history, noise)


def _language_model(weights: Weights, config: SavedDecoder) -> tuple[Decoder, Tensor]:
    """Of a mixture's routers, speech goes through the one for text."""
    variant = DecoderVariant(head_norms=False, qkv_bias=True)
    if isinstance(config, BailingMoe):
        weights = weights.spelt(BAILING_SPELLINGS)
        variant = DecoderVariant(
            head_norms=False, qkv_bias=config.use_qkv_bias, joined_qkv=True, shared_expert=True, shared_gate=False
        )
    return Decoder(weights, config.decoder, variant), weights.take(
        "embed_tokens.weight", config.vocab_size, config.hidden_size
    )


def _blocks(weights: Weights, config: Blocks, length: int) -> ShortTransformer:
    variant = DecoderVariant(head_norms=False, gate="gelu", adjacent_pairs=True)
    return ShortTransformer(weights.spelt(BLOCK_SPELLINGS), config.decoder, variant, length)


class _Aggregator:
    """Patches [rows, frames, channels] to the language model's inputs."""

    def __init__(self, weights: Weights, config: Config) -> None:
        width = config.aggregator_config.hidden_size
        self._ops = weights.device.ops
        self._summary = weights.take("word_embedder.weight", 1, width)
        self._into = (weights / "x_embedder").affine(width, config.audio_tokenizer_config.enc_kwargs.latent_dim)
        self._layers = _blocks(weights, config.aggregator_config, 1 + config.ditar_config.patch_size)
        self._out_of = (weights / "final_layer.linear").affine(
            config.llm_config.hidden_size, width, norm=self._layers.norm
        )

    def __call__(self, patches: Tensor) -> Tensor:
        x = torch.cat([self._summary.expand(len(patches), 1, -1), self._ops.product(patches, self._into)], 1)
        return self._ops.linear(self._layers(x, slice(1)), self._out_of)


class _Flow:
    """Guided Euler steps from time 0 to 1. The DiT reads the time plus the condition, the history and the patch."""

    def __init__(self, weights: Weights, config: Config, language_model: Decoder) -> None:
        dit = config.ditar_config
        width = dit.hidden_size
        channels = config.audio_tokenizer_config.enc_kwargs.latent_dim
        self._ops = weights.device.ops
        self._patch = dit.patch_size
        self._layers = _blocks(weights, dit, 1 + dit.history + dit.patch_size)
        self._into = (weights / "x_embedder").affine(width, channels)
        self._condition = (weights / "c_embedder.cond_embedder").affine(
            width, language_model.width, norm=language_model.norm
        )
        self._out_of = (weights / "final_layer.linear").affine(channels, width, norm=self._layers.norm)
        times = [1 - math.cos(math.pi / 2 * point / GRID[-1]) for point in GRID]
        self._sizes = [end - start for start, end in pairwise(times)]
        own = weights / "t_embedder.time_mlp"
        self._times = embed_times(times[:-1], own / 0, own / 2, TIME_FEATURES, width).to(weights.device.dtype)

    def __call__(self, hidden: Tensor, history: Tensor, x: Tensor) -> Tensor:
        ops = self._ops
        conditions = ops.linear(torch.cat([hidden, torch.zeros_like(hidden)]), self._condition).view(2, len(x), 1, -1)
        frames = ops.product(torch.cat([history, x.to(history.dtype)], 1), self._into)
        template = torch.cat([conditions, frames.expand(2, -1, -1, -1)], 2)
        for time, size in zip(self._times, self._sizes, strict=True):
            tokens = template.clone()
            tokens[:, :, 0] += time
            tokens[:, :, -self._patch :] = ops.product(x.to(tokens.dtype), self._into)
            latest = self._layers(tokens, slice(-self._patch, None))
            guided, free = ops.linear(latest, self._out_of, "logits").view(2, *x.shape)
            x = x.add(torch.lerp(free, guided, 1 + GUIDANCE), alpha=size)
        return x
