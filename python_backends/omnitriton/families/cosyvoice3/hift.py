"""CosyVoice3's vocoder: a causal HiFT, which filters a source of harmonics and noise, and ends in an inverse STFT."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.families.cosyvoice3.config import Hift
from omnitriton.layers.hifigan import BlockKind, Convolution, ResidualBlock, Snake, blend, convolution
from omnitriton.layers.mel_dit import affine
from omnitriton.layers.weights import Weights
from omnitriton.ops.flow import within
from omnitriton.protocol.topology import SAMPLE_RATE

PITCH_LOOKAHEAD = 3  # frames
NOISE_FRAMES = 500  # after which the source's noise repeats


def source_noise(samples: int, harmonics: int) -> Tensor:
    return torch.rand(samples, harmonics, generator=torch.Generator().manual_seed(0))


def filter_rows(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """An unpadded convolution over [time, channels], as a product: the library would plan again for every length."""
    return F.linear(x.unfold(0, weight.shape[2], 1).flatten(1), weight.flatten(1), bias)


class Source:
    """Owns the pitch predictor's weights and the source's noise. The code2wav engine thread runs it.

    In float64, since a phase sums every error in the pitch before it.
    """

    def __init__(self, weights: Weights, config: Hift) -> None:
        own = weights / "f0_predictor"
        width = config.f0_predictor.cond_channels
        count = config.nb_harmonics + 1
        sizes = [(config.in_channels, PITCH_LOOKAHEAD + 1), *[(width, 3)] * 4]
        layers = [convolution(own / "condnet" / (2 * at), width, *size, True) for at, size in enumerate(sizes)]
        self._layers = [(layer.weight.double(), layer.bias.double()) for layer in layers]
        self._pitch = [part.double() for part in affine(own / "classifier", 1, width)]
        self._mix = affine(weights / "m_source.l_linear", 1, count)
        self._config = config
        self.hop = math.prod(config.upsample_rates) * config.istft_params.hop_len
        noise = source_noise(NOISE_FRAMES * self.hop, count).to(weights.device.place)
        self._noise = (noise @ self._mix[0].T).view(NOISE_FRAMES, self.hop)
        self._harmonics = torch.arange(1, count + 1, device=weights.device.place)

    def pitch(self, mel: Tensor) -> Tensor:
        """In hertz, for each frame."""
        x = mel.double()
        for at, layer in enumerate(self._layers):
            x = F.elu(filter_rows(F.pad(x, (0, 0, 2, 0) if at else (0, 0, 0, PITCH_LOOKAHEAD)), *layer))
        return F.linear(x, *self._pitch)[:, 0].abs()

    def __call__(self, pitch: Tensor, turns: Tensor, position: int) -> Tensor:
        """[frames, hop], from each frame's pitch and its phase in turns. The harmonics hold still within a frame."""
        config = self._config
        voiced = pitch[:, None] > config.nsf_voiced_threshold
        harmonics = (2 * math.pi * turns[:, None] * self._harmonics).sin().float() * config.nsf_alpha * voiced
        noise = self._noise[torch.arange(position, position + len(pitch), device=pitch.device) % NOISE_FRAMES]
        return (
            F.linear(harmonics, *self._mix) + noise * torch.where(voiced, config.nsf_sigma, config.nsf_alpha / 3)
        ).tanh()

    def turns(self, pitch: Tensor) -> Tensor:
        """Before each frame, and after the last."""
        return F.pad(pitch.cumsum(0), (1, 0)) * (self.hop / SAMPLE_RATE)


def _snake(weights: Weights, channels: int, unit: int, which: int) -> Snake:
    alpha = weights.take(f"activations{which + 1}.{unit}.alpha", channels)
    return Snake(weights.device, alpha, alpha)


class _Stage:
    def __init__(self, weights: Weights, config: Hift, at: int, kind: BlockKind) -> None:
        channels = config.base_channels >> at + 1
        bins = config.istft_params.n_fft + 2
        self.stride = config.upsample_rates[at]
        coarser = math.prod(config.upsample_rates[at + 1 :])
        self.upsample = convolution(
            weights / "ups" / at, channels, 2 * channels, config.upsample_kernel_sizes[at], True
        )
        down = convolution(weights / "source_downs" / at, channels, bins, 2 * coarser if coarser > 1 else 1, True)
        self.down = Convolution(down.weight, down.bias, coarser - 1, 0, stride=coarser)
        sizes = config.source_resblock_kernel_sizes[at], config.source_resblock_dilation_sizes[at]
        self.source = ResidualBlock(weights / "source_resblocks" / at, channels, *sizes, kind)
        kinds = list(zip(config.resblock_kernel_sizes, config.resblock_dilation_sizes, strict=True))
        self.blocks = [
            ResidualBlock(weights / "resblocks" / index, channels, *sizes, kind)
            for index, sizes in enumerate(kinds, at * len(kinds))
        ]


class Filter:
    """Owns the upsampling stages' weights and the STFT's matrices. The code2wav engine thread runs it."""

    def __init__(self, weights: Weights, config: Hift, dtype: torch.dtype) -> None:
        self._config = config
        kind = BlockKind(True, _snake, dtype)
        size = config.istft_params.n_fft
        ahead = config.conv_pre_look_right
        first = convolution(weights / "conv_pre", config.base_channels, config.in_channels, ahead + 1, True)
        self._first = first._replace(before=0, after=ahead)
        self._stages = [_Stage(weights, config, at, kind) for at in range(len(config.upsample_rates))]
        self._last = convolution(weights / "conv_post", size + 2, config.base_channels >> len(self._stages), 7, True)
        window = torch.hann_window(size)
        bins = torch.eye(size // 2 + 1)
        forward = torch.fft.rfft(window.diag())
        inverse = torch.fft.irfft(torch.cat([bins + 0j, bins * 1j])) * window
        matrices = torch.cat([forward.real, forward.imag], 1), inverse.T, window.square()[:, None]
        self._forward, self._inverse, self._envelope = (each.to(weights.device.place) for each in matrices)

    def __call__(self, mel: Tensor, source: Tensor, lengths: Tensor) -> Tensor:
        """From [batch, frames, mels] and [batch, frames, hop], samples in the shape of the second."""
        samples = lengths * source.shape[2]
        spectrum = self._stft(source.flatten(1), samples)
        x = self._first(mel.mT)
        for stage in self._stages:
            x = stage.upsample(F.leaky_relu(x, self._config.lrelu_slope).repeat_interleave(stage.stride, 2))
            if stage is self._stages[-1]:
                x = F.pad(x, (1, 0), "reflect")
            x = blend(stage.blocks, x + blend([stage.source], stage.down(spectrum), lengths), lengths)
        magnitude, phase = self._last(F.leaky_relu(x)).chunk(2, 1)
        magnitude = magnitude.exp().clamp(max=100)
        phase = phase.sin()
        limit = self._config.audio_limit
        wave = self._inverse_stft(torch.cat([magnitude * phase.cos(), magnitude * phase.sin()], 1), samples)
        return wave.clamp(-limit, limit).reshape(source.shape)

    def _stft(self, source: Tensor, samples: Tensor) -> Tensor:
        """Centred, with each row reflected at its own ends. torch's reads its tensors on the host."""
        size = self._config.istft_params.n_fft
        hop = self._config.istft_params.hop_len
        last = samples[:, None] - 1
        times = torch.arange(-size // 2, source.shape[1] + size // 2, device=source.device).abs()
        return (source.gather(1, (last - (last - times).abs()).clamp(min=0)).unfold(1, size, hop) @ self._forward).mT

    def _inverse_stft(self, spectrum: Tensor, samples: Tensor) -> Tensor:
        size = self._config.istft_params.n_fft
        hop = self._config.istft_params.hop_len
        pieces = torch.cat([self._inverse @ spectrum, self._envelope.expand(len(spectrum), -1, spectrum.shape[2])], 1)
        total = (spectrum.shape[2] - 1) * hop + size
        added = F.fold(within(pieces, samples // hop + 1), (1, total), (1, size), stride=(1, hop))
        wave, envelope = added[:, :, 0, size // 2 : -size // 2].unbind(1)
        return wave / envelope.clamp(min=1e-3)
