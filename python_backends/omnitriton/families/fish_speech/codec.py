"""Fish Speech's codec: a DAC with transformers around its quantiser. It streams, and it encodes clips."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.engine.codec_runner import Codec
from omnitriton.families.fish_speech.config import Config
from omnitriton.layers.dac import DacDecoder, DacEncoder, Layer, causal_convolution, snake_layer
from omnitriton.layers.decoder import LLAMA_SPELLINGS, Decoder, DecoderVariant
from omnitriton.layers.hifigan import convolution
from omnitriton.layers.streaming_convs import ConvNextUpsampler, StreamingConvs
from omnitriton.layers.uncached import SlidingTransformer
from omnitriton.layers.weights import Weights
from omnitriton.stages.talker.reference_audio import SerialClipEncoder

CONV_SPELLINGS = {f".{name}": f".conv.{name}" for name in ("weight_g", "weight_v", "bias")}
TRANSFORMER_SPELLINGS = {
    "self_attn_layer_scale.scale": "attention_layer_scale.gamma",
    "mlp_layer_scale.scale": "ffn_layer_scale.gamma",
    **LLAMA_SPELLINGS,
}


def _variant(window: int) -> DecoderVariant:
    return DecoderVariant(head_norms=False, layer_scales=True, window=window, joined_qkv=True, adjacent_pairs=True)


class _Quantiser(NamedTuple):
    """One group's. It finds codes in a few dimensions."""

    weights: Weights
    codebook: Tensor
    vectors: Tensor  # each code's, at the codec's width


def _quantisers(weights: Weights, config: Config) -> list[_Quantiser]:
    codec = config.codec_config
    own = config.audio_decoder_config
    sizes = {"semantic_quantizer.quantizers.0": own.vocab_size}
    sizes |= {f"quantizer.quantizers.{at}": codec.codebook_size for at in range(own.num_codebooks - 1)}
    found = []
    for name, size in sizes.items():
        group = weights / "quantizer" / name
        codebook = group.take("codebook.weight", size, codec.codebook_dim)
        widening = (group / "out_proj").weight_normed(codec.width, codec.codebook_dim, 1)[..., 0]
        found.append(
            _Quantiser(group, codebook, F.linear(codebook, widening, group.take("out_proj.bias", codec.width)))
        )
    return found


class Code2Wav(Codec):
    """The talker may sample a code past the end of a small codebook, which stands for its last."""

    def __init__(self, weights: Weights, config: Config, slots: int) -> None:
        codec = config.codec_config
        self.device = weights.device
        self.groups = config.audio_decoder_config.num_codebooks
        self.codebook = config.audio_decoder_config.vocab_size
        self.samples_per_frame = codec.hop
        codes = torch.arange(self.codebook, device=weights.device.place)
        self._table = torch.cat(
            [each.vectors[codes.clamp(max=len(each.vectors) - 1)] for each in _quantisers(weights, config)]
        )
        saved = weights.spelt(TRANSFORMER_SPELLINGS) / "quantizer.post_module"
        self.transformer = Decoder(saved, codec.transformer(codec.quantizer_layers), _variant(codec.quantizer_window))
        self._final_norm = self.transformer.final_norm
        convs = StreamingConvs(weights.device, slots)
        self._upsamplers = [
            ConvNextUpsampler(convs, weights / "quantizer.upsample" / at, codec.width, stride)
            for at, stride in enumerate(reversed(codec.downsample_factor))
        ]
        opening, *layers = (
            weights.spelt(CONV_SPELLINGS) / "decoder.model" / at for at in range(len(codec.decoder_rates) + 3)
        )
        first = convs.causal(
            opening.weight_normed(codec.decoder_dim, codec.width, 7), opening.take("bias", codec.decoder_dim)
        )
        self._decoder = DacDecoder(convs, first, layers, codec.decoder_rates)

    def embed(self, codes: Tensor, frames: Tensor) -> Tensor:
        return self.device.ops.embed(codes, self._table)

    def synthesise(self, hidden: Tensor, codes: Tensor, frames: Tensor) -> Tensor:
        x = self._final_norm(hidden)
        for upsampler in self._upsamplers:
            x = upsampler(x, frames)
        return self._decoder(x, frames)


class ClipEncoder(SerialClipEncoder[np.ndarray]):
    """A clip to its codes, int16 [frames, groups]. Only the clip encoder thread calls it."""

    def __init__(self, weights: Weights, config: Config) -> None:
        codec = config.codec_config
        super().__init__(weights.device, codec.sample_rate, codec.hop)
        weights = weights.in_plain_ops()
        width = codec.width
        own = weights.spelt(CONV_SPELLINGS) / "encoder.block"
        last = len(codec.encoder_rates)

        def transformer(name: str, layers: int, window: int) -> Layer:
            run = SlidingTransformer(
                weights.spelt(TRANSFORMER_SPELLINGS) / name, codec.transformer(layers), _variant(window)
            )
            return lambda x: run(x[0].T).T[None]

        self._layers: list[Layer] = [
            DacEncoder(own, codec.encoder_dim, codec.encoder_rates),
            transformer(f"encoder.block.{last}.block.5", codec.encoder_layers, codec.encoder_window),
            snake_layer(own / (last + 1), width),
            causal_convolution(own / (last + 2), width, width, 3),
            *(
                _downsampler(weights / "quantizer.downsample" / at, width, stride)
                for at, stride in enumerate(codec.downsample_factor)
            ),
            transformer("quantizer.pre_module", codec.quantizer_layers, codec.quantizer_window),
        ]
        self._quantisers = _quantisers(weights, config)
        self._narrowings = [
            causal_convolution(each.weights / "in_proj", codec.codebook_dim, width, 1) for each in self._quantisers
        ]

    def encode_one(self, clip: np.ndarray) -> np.ndarray:
        x = self.padded(clip).to(self.device.dtype)[None, None]
        for layer in self._layers:
            x = layer(x)
        codes = []
        for quantiser, narrow in zip(self._quantisers, self._narrowings, strict=True):
            codes.append((F.normalize(quantiser.codebook.float()) @ narrow(x)[0].float()).argmax(0))
            x = x - quantiser.vectors[codes[-1]].T
        return torch.stack(codes, 1)[: -(-len(clip) // self.hop)].short().cpu().numpy()


def _downsampler(weights: Weights, width: int, stride: int) -> Layer:
    """A strided convolution, then a ConvNeXt block."""
    shorten = convolution(weights / "0.conv", width, width, stride, causal=True)._replace(before=0, stride=stride)
    block = weights / 1
    depthwise = convolution(block / "dwconv.conv", width, 1, 7, causal=True)
    norm = block.take("norm.weight", width), block.take("norm.bias", width)
    widen = (block / "pwconv1").affine(4 * width, width)
    narrow = (block / "pwconv2").affine(width, 4 * width)
    gamma = block.take("gamma", width)
    ops = weights.device.ops

    def run(x: Tensor) -> Tensor:
        x = shorten(x)
        normed = F.layer_norm(depthwise(x).mT, (width,), *norm, eps=1e-6)
        return x + (gamma * ops.product(ops.gelu_product(normed, widen, tanh=False), narrow)).mT

    return run
