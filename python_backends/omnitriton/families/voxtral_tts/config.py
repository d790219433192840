"""Voxtral TTS's params.json. What it leaves out has the reference's default."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

from omnitriton.layers.decoder_config import DecoderConfig

CONFIG_FILE = "params.json"
WEIGHT_FILE = "consolidated.safetensors"
TOKENIZER_FILE = "tekken.json"
END_OF_AUDIO = 1
SPECIAL_CODES = 2  # come first in every group

Counts = Annotated[str, Meta(pattern=r"^[1-9]\d*(,[1-9]\d*)*$")]
VoiceName = Annotated[str, Meta(pattern=r"^[a-z0-9_-]+$")]


def voice_file(name: str) -> str:
    return f"voice_embedding/{name}.pt"


def _counts(text: str) -> list[int]:
    return [*map(int, text.split(","))]


class Transformer(Struct, frozen=True, kw_only=True):
    dim: int
    hidden_dim: int
    head_dim: int
    n_heads: int
    n_kv_heads: int
    norm_eps: float = 1e-5
    rope_theta: float = 10_000
    use_biases: Literal[False] = False

    def decoder(self, layers: int) -> DecoderConfig:
        return DecoderConfig(
            hidden_size=self.dim,
            intermediate_size=self.hidden_dim,
            num_hidden_layers=layers,
            num_attention_heads=self.n_heads,
            num_key_value_heads=self.n_kv_heads,
            head_dim=self.head_dim,
            rms_norm_eps=self.norm_eps,
            rope_parameters={"rope_theta": self.rope_theta},
        )


class Flow(Transformer, frozen=True, kw_only=True):
    n_layers: int
    n_decoding_steps: int | None = None

    @property
    def steps(self) -> int:
        return self.n_decoding_steps or 7


class AudioModel(Struct, frozen=True):
    semantic_codebook_size: int
    acoustic_codebook_size: int  # evenly spaced levels, from -1 to 1
    n_acoustic_codebook: int
    acoustic_transformer_args: Flow


class Codec(Transformer, frozen=True, kw_only=True):
    voice: Annotated[dict[VoiceName, int], Meta(min_length=1)]
    n_heads: Literal[1, 2, 4, 8, 16]  # ALiBi's slopes follow another rule for other counts
    sampling_rate: int = 24_000
    pretransform_patch_size: int = 240  # samples in a row of its last layer
    patch_proj_kernel_size: int = 7
    semantic_dim: int = 256
    attn_sliding_window_size: int = 16  # rows before its own that one of the last layer's sees
    qk_norm_eps: float = 1e-6
    norm_eps: float = 1e-2
    decoder_transformer_lengths_str: Counts = "2,2,2,2"
    decoder_convs_kernels_str: Literal["3,4,4,4"] = "3,4,4,4"
    decoder_convs_strides_str: Literal["1,2,2,2"] = "1,2,2,2"
    half_attn_window_upon_downsampling: Literal[True] = True
    conv_weight_norm: Literal[True] = True
    qk_norm: Literal[True] = True
    layer_scale: Literal[True] = True
    causal: Literal[True] = True

    @property
    def stages(self) -> list[tuple[int, int, int]]:
        """The taps and the stride of each one's convolution, and its transformer's layers."""
        listed = self.decoder_convs_kernels_str, self.decoder_convs_strides_str, self.decoder_transformer_lengths_str
        return list(zip(*map(_counts, listed), strict=True))

    @property
    def rows_per_frame(self) -> int:
        return math.prod(_counts(self.decoder_convs_strides_str))

    @property
    def hop(self) -> int:
        return self.pretransform_patch_size * self.rows_per_frame


class Multimodal(Struct, frozen=True):
    audio_model_args: AudioModel
    audio_tokenizer_args: Codec


class Config(Transformer, frozen=True, kw_only=True):
    n_layers: int
    vocab_size: int
    multimodal: Multimodal
    quantization: None = None  # its tensors would be read without their scales
