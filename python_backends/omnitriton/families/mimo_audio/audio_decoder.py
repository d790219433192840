"""The audio tokenizer's second half: padded windows of codes to samples, in operations that a graph can hold."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.families.mimo_audio.audio_encoder import read_codebooks, rotation
from omnitriton.families.mimo_audio.config import MELS_A_FRAME, Stack, TokenizerConfig, first_rows
from omnitriton.families.mimo_audio.windows import LONGEST_WINDOW
from omnitriton.layers.encoder import audio_layers, layer_norm
from omnitriton.layers.weights import Weights

BLOCK = 64  # of the vocoder's queries, which read one stretch of keys
LARGEST_MAGNITUDE = 100
NORM_EPS = 1e-5

Attend = Callable[[Tensor], Tensor]  # [windows, rows, 3, heads, width] to [windows, rows, heads, width]


class AudioDecoder:
    """Owns its weights and no state. The code2wav stage's engine thread runs it."""

    def __init__(self, weights: Weights, config: TokenizerConfig) -> None:
        own = weights / "decoder"
        self.device = weights.device
        self._config = config
        self._table = torch.cat(read_codebooks(weights, config))
        self._offsets = torch.tensor(first_rows(config.codebook_size), dtype=torch.int32, device=self.device.place)
        self._upsample = _Upsampler(own / "dconv1", config.d_model, config.d_model, taps=2)
        self._transformer = _Transformer(own, config.decoder)
        self._to_mels = _Upsampler(own / "dconv2", config.d_model, config.n_mels, taps=3)
        self._from_mels = (own / "vocoder.embeddings").affine(config.vocoder_dim, config.n_mels, bias=False)
        self._vocoder = _Transformer(own / "vocoder", config.vocoder)
        head = own.in_plain_ops(torch.float32) / "vocoder.head.out"
        self._head = head.take("weight", config.nfft + 2, config.vocoder_dim), head.take("bias", config.nfft + 2)
        self._window = torch.hann_window(config.nfft, device=self.device.place)

    def __call__(self, codes: Tensor, lengths: Tensor) -> Tensor:
        """int32 [windows, frames, codebooks] to float32 [windows, frames, samples]."""
        ops = self.device.ops
        windows, frames, _ = codes.shape
        x = ops.embed((codes + self._offsets).flatten(0, 1), self._table).view(windows, frames, -1)
        x = self._transformer(self._upsample(x, lengths), _causal_attention)
        x = ops.product(self._to_mels(x, 2 * lengths), self._from_mels)
        back, ahead = self._config.vocoder_attn_window_size
        bias = _band(x, MELS_A_FRAME * lengths, back, ahead)
        x = self._vocoder(x, partial(_banded_attention, bias=bias, back=back, ahead=ahead))
        return self._samples(F.linear(x.float(), *self._head), MELS_A_FRAME * lengths).reshape(windows, frames, -1)

    def _samples(self, spectra: Tensor, lengths: Tensor) -> Tensor:
        magnitude, phase = spectra.chunk(2, -1)
        magnitude = magnitude.exp().clamp(max=LARGEST_MAGNITUDE)
        waves = torch.fft.irfft(torch.complex(magnitude * phase.cos(), magnitude * phase.sin()))
        windows = _within(spectra, lengths) * self._window
        return self._overlapped(waves * windows) / self._overlapped(windows.square()).clamp(min=1e-11)

    def _overlapped(self, waves: Tensor) -> Tensor:
        """Each is centred on its own hop."""
        _, count, size = waves.shape
        hop = self._config.hop_length
        margin = (size - hop) // 2
        total = F.fold(waves.mT, (1, (count - 1) * hop + size), (1, size), stride=(1, hop))
        return total[:, 0, 0, margin:-margin]


class _Upsampler:
    """A transposed convolution that doubles the rows, and a norm over all of a window's rows and channels at once."""

    def __init__(self, weights: Weights, inputs: int, outputs: int, taps: int) -> None:
        self._ops = weights.device.ops
        self._taps = taps
        self._linear = weights.linear(weights.take("conv.weight", inputs, outputs, taps).permute(2, 1, 0).flatten(0, 1))
        self._bias = weights.take("conv.bias", outputs)
        self._gain = weights.take("norm.weight", outputs)
        self._shift = weights.take("norm.bias", outputs)

    def __call__(self, x: Tensor, lengths: Tensor) -> Tensor:
        taps = self._ops.product(x * _within(x, lengths), self._linear).float().unflatten(2, (self._taps, -1))
        y = F.pad(taps[:, :, :2].flatten(1, 2), (0, 0, 0, 1)) + self._bias
        if self._taps > 2:
            y[:, 2::2] += taps[:, :, 2]
        rows = 2 * lengths + self._taps - 2  # the norm takes in a last one that is then cut off
        shares = _within(y, rows) / (rows * y.shape[2])[:, None, None]
        y = y - (y * shares).sum((1, 2), keepdim=True)
        y = y * ((y.square() * shares).sum((1, 2), keepdim=True) + NORM_EPS).rsqrt()
        return (y[:, :-1] * self._gain + self._shift).to(x.dtype)


class _Transformer:
    def __init__(self, weights: Weights, stack: Stack) -> None:
        self._rotation = rotation(stack, MELS_A_FRAME * LONGEST_WINDOW, weights.device.place)
        self._layers = audio_layers(weights, stack, key_bias=False)
        self._norm = layer_norm(weights / "layer_norm", stack.d_model)

    def __call__(self, x: Tensor, attend: Attend) -> Tensor:
        """Overwrites [windows, rows, width]."""
        rope = self._rotation[: x.shape[1]].repeat(len(x), 1, 1)
        rows = x.flatten(0, 1)
        for layer in self._layers:
            layer.finish(rows, attend(layer.project(rows, rope).unflatten(0, x.shape[:2])).reshape(rows.shape))
        return self._norm(rows).view(x.shape)


def _within(x: Tensor, lengths: Tensor) -> Tensor:
    """[windows, rows, 1]"""
    return torch.arange(x.shape[1], device=x.device)[:, None] < lengths[:, None, None]


def _causal_attention(qkv: Tensor) -> Tensor:
    queries, keys, values = qkv.permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(queries, keys, values, is_causal=True).transpose(1, 2)


def _reach(back: int, ahead: int) -> int:
    """The keys that a block reads. Attention's kernels want a multiple of 16."""
    return -(-(back + BLOCK + ahead) // 16) * 16


def _band(x: Tensor, lengths: Tensor, back: int, ahead: int) -> Tensor:
    """What is added to the scores: [windows * blocks, 1, queries, keys]. A row of padding still sees itself."""
    starts = torch.arange(0, x.shape[1], BLOCK, device=x.device)[:, None, None]
    queries = starts + torch.arange(BLOCK, device=x.device)[:, None]
    keys = starts - back + torch.arange(_reach(back, ahead), device=x.device)
    near = (keys >= (queries - back).clamp(min=0)) & (keys <= queries + ahead)
    visible = (near & (keys < lengths[:, None, None, None])) | (keys == queries)
    return x.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf).flatten(0, 1)[:, None]


def _banded_attention(qkv: Tensor, bias: Tensor, back: int, ahead: int) -> Tensor:
    windows, rows, _, heads, width = qkv.shape
    reach = _reach(back, ahead)
    padded = F.pad(qkv.flatten(2), (0, 0, back, -rows % BLOCK + reach - BLOCK - back))
    blocks = padded.unfold(1, reach, BLOCK).mT.contiguous().view(-1, reach, 3, heads, width)
    queries, keys, values = blocks.permute(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(queries[:, :, back : back + BLOCK], keys, values, bias)
    return mixed.transpose(1, 2).reshape(windows, -1, heads, width)[:, :rows]
