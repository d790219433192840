"""Mimi's encoder, from samples to codes, for a padded batch. Activations are [count, time, channels].

Everything is causal, so padding reaches a clip only where a strided convolution fills up the clip's last stride.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.families.qwen3_tts.config import CodecEncoder
from omnitriton.layers.weights import Weights
from omnitriton.loading.models import in_float32

DOWNSAMPLE = 2  # positions of the transformer in a frame


class MimiEncoder:
    """Holds only weights. A call reads nothing on the host, so a graph can record it."""

    def __init__(self, weights: Weights, config: CodecEncoder, groups: int, most_frames: int) -> None:
        width = config.hidden_size
        self.samples_per_frame = math.prod(config.upsampling_ratios) * DOWNSAMPLE
        self._seanet = _SEANet(weights / "encoder.layers", config)
        layers = weights / "encoder_transformer.layers"
        self._layers = [_TransformerLayer(layers / at, config) for at in range(config.num_hidden_layers)]
        self._rope = _rope(config, most_frames * DOWNSAMPLE).to(weights.device.place, weights.device.dtype)
        self._downsample = weights.take("downsample.conv.weight", width, width, 2 * DOWNSAMPLE).mT.flatten(1)
        quantizer = in_float32(weights / "quantizer")
        semantic = config.num_semantic_quantizers
        self._semantic = _ResidualQuantizer(quantizer / "semantic_residual_vector_quantizer", config, semantic)
        self._acoustic = _ResidualQuantizer(quantizer / "acoustic_residual_vector_quantizer", config, groups - semantic)

    def __call__(self, samples: Tensor, lengths: Tensor) -> Tensor:
        """[count, whole frames of samples] to [count, frames, groups]. A clip's last frame may be a part of one."""
        x, lengths = self._seanet(samples, lengths)
        for layer in self._layers:
            layer(x, self._rope[:, : x.shape[1]])
        latents = F.linear(_replicated_windows(x, lengths), self._downsample).flatten(0, 1).float()
        codes = torch.stack([*self._semantic(latents), *self._acoustic(latents)], 1)
        return codes.unflatten(0, (len(samples), -1))


class _CausalConv:
    """One matrix product for each tap, over shifted views, so that nothing is padded, unfolded or transposed.

    With a stride, that many rows are read side by side as one, and `taps` counts such rows.
    """

    def __init__(
        self, weights: Weights, inputs: int, outputs: int, taps: int, stride: int = 1, dilation: int = 1
    ) -> None:
        self.stride = stride
        self._dilation = dilation
        weight = weights.take("conv.weight", outputs, inputs, taps * stride).unflatten(2, (taps, stride))
        self._taps = weight.permute(2, 0, 3, 1).flip(0).flatten(2).contiguous()  # the present first
        self._bias = weights.take("conv.bias", outputs)

    def __call__(self, x: Tensor) -> Tensor:
        x = x.view(len(x), -1, self._taps.shape[2])
        y = F.linear(x, self._taps[0], self._bias)
        for tap in range(1, len(self._taps)):
            delay = tap * self._dilation
            y[:, delay:].baddbmm_(x[:, :-delay], self._taps[tap].T.expand(len(x), -1, -1))
        return y


class _SEANet:
    """Its layers are numbered on disk together with the activations between them."""

    def __init__(self, weights: Weights, config: CodecEncoder) -> None:
        channels = config.num_filters
        first = weights.take("0.conv.weight", channels, 1, config.kernel_size)[:, 0]
        self._first = F.pad(first, (-config.kernel_size % 8, 0))  # tensor cores take rows in eights
        self._first_bias = weights.take("0.conv.bias", channels)
        self._levels = []
        at = 1
        for stride in reversed(config.upsampling_ratios):
            units = [
                _ResidualUnit(weights / (at + depth), config, channels, config.dilation_growth_rate**depth)
                for depth in range(config.num_residual_layers)
            ]
            at += len(units) + 2
            self._levels.append((units, _CausalConv(weights / (at - 1), channels, 2 * channels, 2, stride)))
            channels *= 2
        self._last = _CausalConv(weights / (at + 1), channels, config.hidden_size, config.last_kernel_size)

    def __call__(self, samples: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        taps = self._first.shape[1]
        x = F.pad(samples.to(self._first.dtype), (taps - 1, 0))
        x = F.linear(x.unfold(1, taps, 1).contiguous(), self._first, self._first_bias)
        for units, downsample in self._levels:
            for unit in units:
                x = unit(x)
            padding = torch.arange(x.shape[1], device=x.device) >= lengths[:, None]
            x = downsample(F.elu_(x).masked_fill_(padding[..., None], 0))
            lengths = (lengths + (downsample.stride - 1)) // downsample.stride
        return self._last(F.elu_(x)), lengths


class _ResidualUnit:
    def __init__(self, weights: Weights, config: CodecEncoder, channels: int, dilation: int) -> None:
        inner = channels // config.compress
        self._narrow = _CausalConv(weights / "block.1", channels, inner, config.residual_kernel_size, dilation=dilation)
        self._widen = _CausalConv(weights / "block.3", inner, channels, 1)

    def __call__(self, x: Tensor) -> Tensor:
        inner = F.elu_(self._narrow(F.elu(x)))
        return self._widen(inner).add_(x)


class _TransformerLayer:
    """It attends to the whole clip so far, as in the makers' package, whatever window the config names."""

    def __init__(self, weights: Weights, config: CodecEncoder) -> None:
        width = config.hidden_size
        inner = config.num_attention_heads * config.head_width
        self._heads = config.num_attention_heads
        self._attention_norm = _layer_norm(weights / "input_layernorm", config)
        self._mlp_norm = _layer_norm(weights / "post_attention_layernorm", config)
        self._qkv = torch.cat([weights.take(f"self_attn.{part}_proj.weight", inner, width) for part in "qkv"])
        out = weights.take("self_attn.o_proj.weight", width, inner)
        self._out = out * weights.take("self_attn_layer_scale.scale", width)[:, None]
        self._up = weights.take("mlp.fc1.weight", config.intermediate_size, width)
        down = weights.take("mlp.fc2.weight", width, config.intermediate_size)
        self._down = down * weights.take("mlp_layer_scale.scale", width)[:, None]

    def __call__(self, x: Tensor, rope: Tensor) -> None:
        """Adds to `x`."""
        rows = x.view(-1, x.shape[2])
        qkv = F.linear(self._attention_norm(x), self._qkv).unflatten(2, (3 * self._heads, 2, -1))
        qk, v = qkv.split(2 * self._heads, 2)
        q, k = (qk * rope[0]).addcmul_(qk.flip(3), rope[1]).chunk(2, 2)
        q, k, v = (each.flatten(3).transpose(1, 2) for each in (q, k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        rows.addmm_(mixed.transpose(1, 2).reshape(len(rows), -1), self._out.T)
        rows.addmm_(F.gelu(F.linear(self._mlp_norm(rows), self._up)), self._down.T)


class _ResidualQuantizer:
    """The first `stages` codebooks, in float32."""

    def __init__(self, weights: Weights, config: CodecEncoder, stages: int) -> None:
        self._project = weights.take("input_proj.weight", config.codebook_dim, config.hidden_size, 1)[..., 0]
        sums = weights.stack("layers.{}.codebook.embed_sum", stages, config.codebook_size, config.codebook_dim)
        usage = weights.stack("layers.{}.codebook.cluster_usage", stages, config.codebook_size)
        self._codebooks = sums / usage.clamp(min=1e-5)[..., None]
        self._offsets = self._codebooks.square().sum(2) / -2  # the nearest entry e has the largest x.e - e.e / 2

    def __call__(self, latents: Tensor) -> list[Tensor]:
        residual = F.linear(latents, self._project)
        codes: list[Tensor] = []
        for codebook, offsets in zip(self._codebooks, self._offsets, strict=True):
            codes.append(F.linear(residual, codebook, offsets).argmax(1))
            residual -= F.embedding(codes[-1], codebook)
        return codes


def _layer_norm(weights: Weights, config: CodecEncoder) -> Callable[[Tensor], Tensor]:
    gain = weights.take("weight", config.hidden_size)
    bias = weights.take("bias", config.hidden_size)
    return lambda x: F.layer_norm(x, gain.shape, gain, bias, config.norm_eps)


def _rope(config: CodecEncoder, positions: int) -> Tensor:
    """[2, positions, 1, 2, half a head]: the factors of a head's halves, and of its halves swapped."""
    rates = 1 / config.rope_theta ** (torch.arange(0, config.head_width, 2) / config.head_width)
    angles = torch.arange(positions)[:, None] * rates
    cos = torch.stack([angles.cos(), angles.cos()], 1)
    sin = torch.stack([-angles.sin(), angles.sin()], 1)
    return torch.stack([cos, sin])[:, :, None]


def _replicated_windows(x: Tensor, lengths: Tensor) -> Tensor:
    """Each frame's inputs side by side, with a clip's first and last rows repeated beyond its ends."""
    count, time, width = x.shape
    positions = torch.arange(-DOWNSAMPLE, time, device=x.device).clamp(min=0).unfold(0, 2 * DOWNSAMPLE, DOWNSAMPLE)
    sources = torch.minimum(positions.flatten(), lengths[:, None] - 1)
    return x.gather(1, sources[..., None].expand(-1, -1, width)).view(count, len(positions), -1)
