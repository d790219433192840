"""Fish Speech S2's config.json, and the shape of its codec."""

import math
from typing import Literal

from msgspec import Struct

from omnitriton.layers.decoder_config import DecoderConfig

CODEC_FILE = "codec.pth"
CODEC_HEAD = 64  # the width of a head in the codec's transformers


class Transformer(Struct, frozen=True, kw_only=True):
    dim: int
    intermediate_size: int
    n_layer: int
    n_head: int
    n_local_heads: int
    head_dim: int
    vocab_size: int
    rope_base: float = 10_000
    norm_eps: float = 1e-5
    attention_qk_norm: bool = False
    attention_qkv_bias: Literal[False] = False
    attention_o_bias: Literal[False] = False
    use_moe: Literal[False] = False

    @property
    def decoder(self) -> DecoderConfig:
        return DecoderConfig(
            hidden_size=self.dim,
            intermediate_size=self.intermediate_size,
            num_hidden_layers=self.n_layer,
            num_attention_heads=self.n_head,
            num_key_value_heads=self.n_local_heads,
            head_dim=self.head_dim,
            rms_norm_eps=self.norm_eps,
            rope_parameters={"rope_theta": self.rope_base},
        )


class Slow(Transformer, frozen=True, kw_only=True):
    tie_word_embeddings: Literal[True] = True


class Fast(Transformer, frozen=True, kw_only=True):
    num_codebooks: int


class Codec(Struct, frozen=True):
    """The makers keep these in their code, and not in the checkpoint."""

    sample_rate: int = 44_100
    encoder_dim: int = 64
    encoder_rates: tuple[int, ...] = (2, 4, 8, 8)
    decoder_dim: int = 1536
    decoder_rates: tuple[int, ...] = (8, 8, 4, 2)
    downsample_factor: tuple[int, ...] = (2, 2)
    codebook_size: int = 1024  # of every group but the first, which has as many as the talker's
    codebook_dim: int = 8
    encoder_layers: int = 4  # of the transformer after the encoder's last block
    encoder_window: int = 512
    quantizer_layers: int = 8  # of each of those before and after the quantiser
    quantizer_window: int = 128

    @property
    def width(self) -> int:
        return self.encoder_dim << len(self.encoder_rates)

    @property
    def hop(self) -> int:
        return math.prod([*self.decoder_rates, *self.downsample_factor])

    def transformer(self, layers: int) -> DecoderConfig:
        return DecoderConfig(
            hidden_size=self.width,
            intermediate_size=3 * self.width,
            num_hidden_layers=layers,
            num_attention_heads=self.width // CODEC_HEAD,
            num_key_value_heads=self.width // CODEC_HEAD,
            rms_norm_eps=1e-5,
            rope_parameters={"rope_theta": 10_000},
        )


class Config(Struct, frozen=True):
    text_config: Slow
    audio_decoder_config: Fast
    semantic_start_token_id: int  # the token of the first group's code 0
    eos_token_id: int
    codec_config: Codec = Codec()

    def __post_init__(self) -> None:
        if self.audio_decoder_config.dim != self.text_config.dim:
            raise ValueError("the two decoders' widths differ")
