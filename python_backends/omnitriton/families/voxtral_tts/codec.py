"""Voxtral's codec, streamed exactly: transformers with short windows and ALiBi, at four rates."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.engine.codec_runner import Codec
from omnitriton.families.voxtral_tts import config as params
from omnitriton.layers.decoder import LLAMA_SPELLINGS, Decoder, DecoderVariant
from omnitriton.layers.history import History, Places
from omnitriton.layers.streaming_convs import StreamingConvs
from omnitriton.layers.weights import PARAMETRIZED, Weights

LONGEST_CHUNK = 16  # frames: each slot keeps that many of every layer's rows
SPELLINGS = {
    "self_attn_layer_scale.scale": "attention_scale",
    "mlp_layer_scale.scale": "ffn_scale",
    **LLAMA_SPELLINGS,
    **{name: f"conv.{saved}" for name, saved in PARAMETRIZED.items()},
}


class Code2Wav(Codec):
    """A frame's vector is its semantic code's, and then the level of each acoustic one.

    Before a stream's start, the first convolution sees its first row, and the last a reflection of its first rows.
    """

    longest_chunk = LONGEST_CHUNK

    def __init__(self, weights: Weights, multimodal: params.Multimodal, slots: int) -> None:
        weights = weights.spelt(SPELLINGS) / "audio_tokenizer"
        config = multimodal.audio_tokenizer_args
        audio = multimodal.audio_model_args
        device = weights.device
        self.device = device
        self.groups = 1 + audio.n_acoustic_codebook
        self.codebook = params.SPECIAL_CODES + audio.semantic_codebook_size
        self.samples_per_frame = config.hop
        self._levels = audio.acoustic_codebook_size
        self._offsets = torch.arange(self.groups, device=device.place) * self.codebook + params.SPECIAL_CODES
        self._semantic = _codebook(
            weights / "quantizer.semantic_codebook", audio.semantic_codebook_size, config.semantic_dim
        )
        blocks = weights / "decoder_blocks"
        (first_taps, _, layers), *later = config.stages
        self._first = _PaddedConv(blocks / 0, config.dim, config.semantic_dim + self.groups - 1, first_taps, 1, slots)
        self._transformers = [_LocalTransformer(blocks / 1, config, layers, 1, slots)]
        self._stretches = []
        convs = StreamingConvs(device, slots)
        for at, (taps, stride, layers) in enumerate(later, 1):
            weight = (blocks / (2 * at)).weight_normed(config.dim, config.dim, taps)
            self._stretches.append(convs.transposed(weight, device.zeros(config.dim), stride))
            rate = self._transformers[-1].rate * stride
            self._transformers.append(_LocalTransformer(blocks / (2 * at + 1), config, layers, rate, slots))
        shape = config.pretransform_patch_size, config.dim, config.patch_proj_kernel_size
        self._last = _PaddedConv(weights / "output_proj", *shape, config.rows_per_frame, slots)
        histories = [
            self._first.history,
            self._last.history,
            *(one for each in self._transformers for one in each.histories),
        ]
        self.slot_bytes = sum(history.slot_bytes for history in histories)

    def embed(self, codes: Tensor, frames: Tensor) -> Tensor:
        codes = (codes - self._offsets).clamp(min=0)
        levels = codes[:, 1:].clamp(max=self._levels - 1) * (2 / (self._levels - 1)) - 1
        return torch.cat([self._semantic[codes[:, 0]], levels.to(self.device.dtype)], 1)

    def synthesise(self, hidden: Tensor, codes: Tensor, frames: Tensor) -> Tensor:
        places = Places(frames, 1)
        x = self._first(hidden, places, places.reaching(self._first.reach).clamp(min=0)).to(hidden.dtype)
        x = self._transformers[0](x, places)
        for stretch, transformer in zip(self._stretches, self._transformers[1:], strict=True):
            places = Places(frames, transformer.rate)
            x = transformer(self.device.ops.conv(x, stretch, frames).view(-1, x.shape[1]), places)
        return self._last(x, places, places.reaching(self._last.reach).abs()).view(len(frames), -1)


def _codebook(weights: Weights, size: int, width: int) -> Tensor:
    exact = weights.in_plain_ops(torch.float32)
    vectors = exact.take("embedding_sum", size, width) / exact.take("cluster_usage", size).clamp(min=1e-5)[:, None]
    return vectors.to(weights.device.dtype)


class _PaddedConv:
    """A causal convolution whose caller says which position each tap reads. Its output is float32."""

    def __init__(self, weights: Weights, outputs: int, inputs: int, taps: int, rate: int, slots: int) -> None:
        self._ops = weights.device.ops
        self._layer = weights.linear(weights.weight_normed(outputs, inputs, taps).mT.flatten(1))
        self.reach = taps - 1
        self.history = History(weights.device, slots, LONGEST_CHUNK * rate + self.reach, inputs)

    def __call__(self, x: Tensor, places: Places, wanted: Tensor) -> Tensor:
        return self._ops.linear(self.history(x, places, wanted).flatten(1), self._layer, "logits")


class _LocalTransformer:
    """Owns each slot's latest keys and values. Queries and keys are normalised across heads, and not rotated."""

    def __init__(self, weights: Weights, config: params.Codec, layers: int, rate: int, slots: int) -> None:
        device = weights.device
        self.rate = rate
        self._config = config
        self._reach = config.attn_sliding_window_size * rate // config.rows_per_frame
        variant = DecoderVariant(head_norms=False, layer_scales=True, final_norm=False)
        self._decoder = Decoder(weights, config.decoder(layers), variant)
        self._widths = [config.n_heads * config.head_dim, *[config.n_kv_heads * config.head_dim] * 2]
        self._query_gains = weights.stack("layers.{}.self_attn.q_norm.weight", layers, self._widths[0])
        self._key_gains = weights.stack("layers.{}.self_attn.k_norm.weight", layers, self._widths[1])
        length = LONGEST_CHUNK * rate + self._reach
        self.histories = [History(device, slots, length, 2 * self._widths[1]) for _ in range(layers)]
        slopes = 2 ** (-8 / config.n_heads * torch.arange(config.n_heads))
        self._alibi = (slopes[:, None] * torch.arange(-self._reach, 1)).to(device.place)

    def __call__(self, x: Tensor, places: Places) -> Tensor:
        wanted = places.reaching(self._reach)
        bias = torch.where(wanted[:, None] >= 0, self._alibi, -torch.inf)[:, :, None].to(x.dtype)
        return self._decoder.run_with(x, partial(self._attend, places, wanted.clamp(min=0), bias))

    def _attend(self, places: Places, wanted: Tensor, bias: Tensor, qkv: Tensor, layer: int) -> Tensor:
        config = self._config
        q, k, v = qkv.split(self._widths, 1)
        q = F.rms_norm(q, q.shape[1:], self._query_gains[layer], config.qk_norm_eps)
        k = F.rms_norm(k, k.shape[1:], self._key_gains[layer], config.qk_norm_eps)
        latest = self.histories[layer](torch.cat([k, v], 1), places, wanted)
        keys, values = latest.unflatten(2, (2, config.n_kv_heads, -1)).permute(2, 0, 3, 1, 4)
        queries = q.view(len(q), config.n_heads, 1, -1)
        grouped = config.n_kv_heads < config.n_heads
        return F.scaled_dot_product_attention(queries, keys, values, bias, enable_gqa=grouped).flatten(1).contiguous()
