"""MMAudio's VAE of spectrograms at 16 kHz. As in EDM2, every layer keeps its input's magnitude. All is float32."""

import math
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.families.dreamid.config import AUDIO_CHANNELS, MELS, SOUND_RATE, Config
from omnitriton.layers.blocks import Block, chain
from omnitriton.layers.weights import Weights
from omnitriton.stages.talker.spectrogram import LogMel

FFT = 1024
HOP = 256
WIDENING = (1, 2, 4)  # of each level
BLOCKS = 2  # in each of the encoder's levels. The decoder's have one more
BRANCH_SHARE = 0.3
LARGEST = 256  # activation
SILU_MAGNITUDE = 0.596


class VoiceEncoder:
    def __init__(self, weights: Weights, config: Config) -> None:
        self._place = weights.device.place
        self._log_mel = LogMel(FFT, HOP, MELS, SOUND_RATE / 2, SOUND_RATE)
        self._means, self._deviations = _statistics(weights)
        self._layers = chain(_encoder(weights / "encoder", config.audio_vae_width))

    def __call__(self, samples: Tensor) -> Tensor:
        """The likeliest latents: [times, channels]."""
        mel = self._log_mel(samples.clamp(-1, 1)).T.to(self._place) / math.log(10)
        return self._layers((mel - self._means) / self._deviations)[0, :AUDIO_CHANNELS].T


class MelDecoder:
    def __init__(self, weights: Weights, config: Config) -> None:
        self._place = weights.device.place
        self._means, self._deviations = _statistics(weights)
        self._layers = chain(_decoder(weights / "decoder", config.audio_vae_width))

    def __call__(self, latents: Tensor) -> Tensor:
        """From [times, channels] to [1, mels, frames]."""
        return self._layers(latents.T[None].to(self._place)) * self._deviations + self._means


def _statistics(weights: Weights) -> tuple[Tensor, Tensor]:
    return weights.take("data_mean", 1, MELS, 1), weights.take("data_std", 1, MELS, 1)


def _encoder(weights: Weights, base: int) -> Iterator[Block]:
    width = base
    yield _conv(weights / "conv_in", MELS, width)
    for level, factor in enumerate(WIDENING):
        own = weights / "down" / level
        for at in range(BLOCKS):
            yield from (_residual(own / "block" / at, width, base * factor), _clipped)
            width = base * factor
        if not level:
            before, after = (_conv(own / "downsample" / name, width, width, taps=1) for name in ("conv1", "conv2"))
            yield from (before, partial(F.avg_pool1d, kernel_size=2), after)
    yield from _middle(weights / "mid", width)
    yield from _last(weights, width, 2 * AUDIO_CHANNELS)


def _decoder(weights: Weights, base: int) -> Iterator[Block]:
    width = base * WIDENING[-1]
    yield _conv(weights / "conv_in", AUDIO_CHANNELS, width)
    yield from _middle(weights / "mid", width)
    for level, factor in reversed([*enumerate(WIDENING)]):
        own = weights / "up" / level
        for at in range(BLOCKS + 1):
            yield from (_residual(own / "block" / at, width, base * factor), _clipped)
            width = base * factor
        if level == 1:
            yield from (partial(torch.repeat_interleave, repeats=2, dim=2), _conv(own / "upsample.conv", width, width))
    yield from _last(weights, width, MELS)


def _middle(weights: Weights, width: int) -> list[Block]:
    qkv = _conv(weights / "attn_1.qkv", width, 3 * width, taps=1)
    out = _conv(weights / "attn_1.proj_out", width, width, taps=1)

    def attend(x: Tensor) -> Tensor:
        q, k, v = _normalised(qkv(x).unflatten(1, (width, 3)), 1).permute(2, 0, 3, 1)
        return _joined(x, out(F.scaled_dot_product_attention(q, k, v).mT))

    before, after = (_residual(weights / name, width, width) for name in ("block_1", "block_2"))
    return [before, attend, after, _clipped]


def _last(weights: Weights, inputs: int, outputs: int) -> list[Block]:
    gain = weights.take("learnable_gain") + 1
    return [_activated, _conv(weights / "conv_out", inputs, outputs), gain.mul]


def _residual(weights: Weights, inputs: int, outputs: int) -> Block:
    branch = chain(
        [_activated, _conv(weights / "conv1", inputs, outputs), _activated, _conv(weights / "conv2", outputs, outputs)]
    )
    skip = _conv(weights / "nin_shortcut", inputs, outputs, taps=1) if inputs != outputs else chain([])

    def run(x: Tensor) -> Tensor:
        normed = _normalised(x, 1)
        return _joined(skip(normed), branch(normed))

    return run


def _conv(weights: Weights, inputs: int, outputs: int, taps: int = 3) -> Block:
    saved = weights.take("weight", outputs, inputs, taps)
    weight = _normalised(saved.flatten(1), 1).view_as(saved) / math.sqrt(inputs * taps)
    return partial(F.conv1d, weight=weight, padding=taps // 2)


def _normalised(x: Tensor, axis: int) -> Tensor:
    return x / (x.square().mean(axis, keepdim=True).sqrt() + 1e-4)


def _joined(x: Tensor, branch: Tensor) -> Tensor:
    return x.lerp(branch, BRANCH_SHARE) / math.hypot(1 - BRANCH_SHARE, BRANCH_SHARE)


def _activated(x: Tensor) -> Tensor:
    return F.silu(x) / SILU_MAGNITUDE


def _clipped(x: Tensor) -> Tensor:
    return x.clamp(-LARGEST, LARGEST)
