"""A reference clip to its latents, through the VAE's encoder, and to its speaker's embedding."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import soxr
import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.families.ming_tts.config import Backbone, Config, Vae
from omnitriton.layers.decoder import DecoderVariant
from omnitriton.layers.uncached import SlidingTransformer
from omnitriton.layers.weights import Weights
from omnitriton.stages.talker.reference_audio import SerialClipEncoder
from omnitriton.stages.talker.speaker_encoder import RATE, CamPlus

# Of each of the encoder's two transformers. The first is saved with more, but the makers' code sets the count for the
# second in the config that both share, so the others never run.
LAYERS = 4


class Reference(NamedTuple):
    embedding: np.ndarray
    latents: np.ndarray  # float32 [frames, channels], in whole patches

    @property
    def nbytes(self) -> int:
        return self.embedding.nbytes + self.latents.nbytes


class VaeEncoder:
    """Samples to each latent's mean and deviation. A frame's rows are followed by one that sums them up."""

    def __init__(self, weights: Weights, config: Vae) -> None:
        weights = weights.in_plain_ops() / "audio.encoder"
        own = config.enc_kwargs
        width = own.backbone.hidden_size
        self._ops = weights.device.ops
        self._config = config
        self._into = (weights / "fc1").affine(width, own.input_dim, bias=False), (weights / "fc2").affine(width, width)
        self._rows = _transformer(weights / "encoder", own.backbone, min(LAYERS, own.backbone.num_hidden_layers))
        self._summary = weights.take("cls_embed", 1, 1, width)
        self._frames = _transformer(weights / "aggregator", own.backbone, LAYERS)
        self._out_of = (weights / "fc3").affine(2 * own.latent_dim, width)

    def __call__(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        rate = self._config.patch_size
        x = samples.view(-1, self._config.enc_kwargs.input_dim)
        for layer in self._into:
            x = self._ops.linear(x, layer)
        x = self._rows(x).unflatten(0, (-1, rate))
        x = self._frames(torch.cat([x, self._summary.expand(len(x), -1, -1)], 1).flatten(0, 1))
        mean, scale = self._ops.linear(x[rate :: rate + 1], self._out_of, "logits").chunk(2, 1)
        return mean, F.softplus(scale) + 1e-4


def _transformer(weights: Weights, config: Backbone, layers: int) -> SlidingTransformer:
    variant = DecoderVariant(head_norms=False, qkv_bias=True, window=config.sliding_window)
    return SlidingTransformer(weights, replace(config.decoder, num_hidden_layers=layers), variant)


def latent_noise(frames: int, channels: int) -> np.ndarray:
    """The talker was trained on sampled latents. They are always sampled alike, so that a clip's can be cached."""
    return np.random.default_rng(0).standard_normal((frames, channels), np.float32)


class ReferenceEncoder(SerialClipEncoder[Reference]):
    """Only the clip encoder thread calls it."""

    def __init__(self, weights: Weights, speaker_encoder: CamPlus, config: Config) -> None:
        vae = config.audio_tokenizer_config
        self._patch = config.ditar_config.patch_size
        super().__init__(weights.device, vae.sample_rate, self._patch * vae.hop)
        self._vae = VaeEncoder(weights, vae)
        self._speaker_encoder = speaker_encoder

    def encode_one(self, clip: np.ndarray) -> Reference:
        return Reference(self._speaker_encoder(soxr.resample(clip, self.sample_rate, RATE)), self.latents(clip))

    def latents(self, clip: np.ndarray) -> np.ndarray:
        posterior = self._vae(self.padded(clip).to(self.device.dtype))
        frames = -(-len(clip) // self.hop) * self._patch
        mean, deviation = (each[:frames].cpu().numpy() for each in posterior)
        return mean + deviation * latent_noise(*mean.shape)
