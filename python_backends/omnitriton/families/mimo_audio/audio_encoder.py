"""The audio tokenizer's first half: a recording to its codes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.audio_utils import mel_filter_bank

from omnitriton.families.mimo_audio.config import Stack, TokenizerConfig
from omnitriton.kernels.operands import Segments
from omnitriton.layers.encoder import AudioStem, audio_layers, layer_norm, segment_tiles
from omnitriton.layers.weights import Weights

SEGMENT = 6000  # rows of the spectrogram that are encoded together


def read_codebooks(weights: Weights, config: TokenizerConfig) -> list[Tensor]:
    return [
        weights.take(f"encoder.quantizer.vq.layers.{at}._codebook.embed", size, config.d_model)
        for at, size in enumerate(config.codebook_size)
    ]


def rotation(stack: Stack, length: int, place: torch.device) -> Tensor:
    """As `ops.rotate` takes it."""
    width = stack.d_model // stack.encoder_attention_heads
    rates = stack.rope_theta ** -(torch.arange(0, width, 2, device=place) / width)
    angles = torch.arange(length, device=place)[:, None] * rates
    return torch.stack([angles.cos(), angles.sin()], 1)


def in_patches(frames: Tensor, size: int) -> Tensor:
    """The last frame is repeated to fill the last patch."""
    return torch.cat([frames, frames[-1:].expand(-len(frames) % size, -1)]).view(-1, size * frames.shape[1])


@dataclass(eq=False)
class Segment:
    mels: Tensor  # [rows, bands], on the host
    codes: Tensor | None = None  # [frames, codebooks] int32, on the device, once it has been encoded

    @property
    def size(self) -> int:
        return len(self.mels)


class AudioEncoder:
    """Owns its weights and no state. Any thread may call `segments`."""

    def __init__(self, weights: Weights, config: TokenizerConfig) -> None:
        own = weights / "encoder"
        width = config.d_model
        self.device = weights.device
        self._config = config
        self._stem = AudioStem(own, config.n_mels, width)
        self._layers = audio_layers(own, config.encoder, key_bias=False)
        self._norm = layer_norm(own / "layer_norm", width)
        self._pool = own.linear(own.take("down_sample_layer.0.weight", width, width, 2).mT.flatten(1))
        self._pool_norm = layer_norm(own / "down_sample_norm", width)
        self._codebooks = [each.float() for each in read_codebooks(weights, config)]
        self._lengths = [each.square().sum(1) for each in self._codebooks]
        self._rotation = rotation(config.encoder, SEGMENT // 2, self.device.place)
        rate = config.sampling_rate
        filters = mel_filter_bank(config.nfft // 2 + 1, config.n_mels, config.fmin, config.fmax or rate // 2, rate)
        self._filters = torch.from_numpy(filters).float()

    def segments(self, samples: np.ndarray) -> list[Segment]:
        config = self._config
        padded = torch.from_numpy(np.pad(samples, (0, max(0, config.nfft - len(samples)))))
        window = torch.hann_window(config.window_size)
        spectrum = torch.stft(padded, config.nfft, config.hop_length, config.window_size, window, return_complex=True)
        mels = (spectrum.abs().T @ self._filters).clamp_(min=1e-7).log_()
        return [*map(Segment, mels.to(self.device.dtype).split(SEGMENT))]

    def encode(self, segments: list[Segment]) -> Iterator[float]:
        """Gives each its codes. It yields each layer's arithmetic."""
        ops = self.device.ops
        stems = [self._stem(self.device.upload(each.mels)[None])[0] for each in segments]
        counts = [len(stem) for stem in stems]
        tile_rows = ops.segment_rows(max(counts))
        tiles = segment_tiles(zip(np.cumsum([0, *counts]).tolist(), counts, strict=False), tile_rows)
        runs = Segments(self.device.upload(torch.from_numpy(tiles)), tile_rows)
        rope = torch.cat([self._rotation[:count] for count in counts])
        x = torch.cat(stems)
        skipped = None
        for number, layer in enumerate(self._layers, 1):
            layer(x, runs, rope)
            if number == self._config.encoder_skip_layer_id:
                skipped = x.clone()
            yield layer.flops(len(x), max(counts))
        pairs = [F.pad(rows, (0, 0, 0, len(rows) % 2)) for rows in self._norm(x, skipped).split(counts)]
        pooled = self._pool_norm(F.gelu(ops.product(torch.cat(pairs).view(-1, 2 * x.shape[1]), self._pool)))
        for segment, codes in zip(
            segments, self._quantise(pooled).split([len(each) // 2 for each in pairs]), strict=True
        ):
            segment.codes = codes

    def _quantise(self, x: Tensor) -> Tensor:
        residual = x.float()
        codes = []
        for codebook, lengths in zip(self._codebooks, self._lengths, strict=True):
            codes.append(torch.addmm(lengths, residual, codebook.T, alpha=-2).argmin(1))
            residual = residual - codebook[codes[-1]]
        return torch.stack(codes, 1).int()
