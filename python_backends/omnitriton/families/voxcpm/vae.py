"""VoxCPM's audio VAE: a causal decoder that streams, and the encoder of reference clips."""

import math
from bisect import bisect_left
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omnitriton.engine.codec_runner import Codec
from omnitriton.families.voxcpm.config import Config, Vae
from omnitriton.layers.dac import DacDecoder, DacEncoder, Modulation, causal_convolution
from omnitriton.layers.streaming_convs import StreamingConvs
from omnitriton.layers.weights import Weights
from omnitriton.stages.talker.reference_audio import SerialClipEncoder

FIRST_BLOCK = 2  # of the decoder's layers, after two convolutions


class VaeDecoder(Codec):
    def __init__(self, weights: Weights, config: Vae, slots: int) -> None:
        self.device = weights.device
        self.groups = config.latent_dim
        self.samples_per_frame = math.prod(config.decoder_rates)
        own = weights / "decoder.model"
        convs = StreamingConvs(weights.device, slots)
        width = config.decoder_dim
        self._mixing = convs.depthwise((own / 0).weight_normed(self.groups, 1, 7), own.take("0.bias", self.groups))
        first = convs.causal((own / 1).weight_normed(width, self.groups, 1), own.take("1.bias", width))
        layers = [own / (FIRST_BLOCK + at) for at in range(len(config.decoder_rates) + 2)]
        modulations = _rate_modulations(weights / "decoder.sr_cond_model", config)
        self._decoder = DacDecoder(convs, first, layers, config.decoder_rates, depthwise=True, modulations=modulations)

    def embed(self, codes: Tensor, frames: Tensor) -> Tensor:
        return self.device.ops.conv(codes.view(torch.float32).to(self.device.dtype), self._mixing, frames)

    def synthesise(self, hidden: Tensor, codes: Tensor, frames: Tensor) -> Tensor:
        return self._decoder(hidden, frames)


def _rate_modulations(weights: Weights, config: Vae) -> list[Modulation]:
    """What tells each block the rate to make."""
    if config.sr_bin_boundaries is None:
        return []
    bins = len(config.sr_bin_boundaries) + 1
    own = bisect_left(config.sr_bin_boundaries, config.output_rate)

    def row(at: int, kind: str) -> Tensor:
        return weights.take(f"{FIRST_BLOCK + at}.{kind}_embed.weight", bins, config.decoder_dim >> at)[own].float()

    return [Modulation(row(at, "scale"), row(at, "bias")) for at in range(len(config.decoder_rates))]


class Reference(NamedTuple):
    """A clip's latents, float32 [frames, channels], in whole patches."""

    to_continue: np.ndarray  # padded at its start
    to_imitate: np.ndarray  # padded at its end; only the second version has these

    @property
    def nbytes(self) -> int:
        return self.to_continue.nbytes + self.to_imitate.nbytes


class VaeEncoder(SerialClipEncoder[Reference]):
    """In float32, as the makers run it. Only the clip encoder thread calls it."""

    def __init__(self, weights: Weights, config: Config) -> None:
        own = weights.in_plain_ops(torch.float32) / "encoder"
        vae = config.audio_vae_config
        super().__init__(weights.device, vae.sample_rate, vae.hop)
        self._config = config
        self._blocks = DacEncoder(own / "block", vae.encoder_dim, vae.encoder_rates, True, not config.is_second)
        self._mean = causal_convolution(own / "fc_mu", vae.latent_dim, self._blocks.width, 3)

    def encode_one(self, clip: np.ndarray) -> Reference:
        padding = -len(clip) % (self._config.patch_size * self.hop)
        to_continue = self._latents(np.pad(clip, (padding, 0)))
        to_imitate = self._latents(np.pad(clip, (0, padding))) if self._config.is_second else to_continue[:0]
        return Reference(to_continue, to_imitate)

    def _latents(self, samples: np.ndarray) -> np.ndarray:
        latents = self._mean(self._blocks(self.padded(samples)[None, None]))
        return latents[0].T[: len(samples) // self.hop].contiguous().cpu().numpy()
