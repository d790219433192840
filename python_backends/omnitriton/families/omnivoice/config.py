"""OmniVoice's config.json, and that of its codec, which is Higgs Audio v2's tokenizer."""

import math
from typing import Any, Literal

from msgspec import Struct

CODEC_FOLDER = "audio_tokenizer"
LONGEST_PASSAGE = 1500  # frames


class Config(Struct, frozen=True):
    llm_config: dict[str, Any]  # a Qwen3's, as transformers reads it
    audio_vocab_size: int = 1025
    audio_mask_id: int = 1024
    num_audio_codebook: int = 8

    def __post_init__(self) -> None:
        if self.llm_config.get("model_type") != "qwen3" or self.audio_mask_id != self.audio_vocab_size - 1:
            raise ValueError("expected a Qwen3, and the mask as the last code")


class Dac(Struct, frozen=True):
    encoder_hidden_size: int = 64
    downsampling_ratios: tuple[int, ...] = (8, 5, 4, 2)
    decoder_hidden_size: int = 1024
    upsampling_ratios: tuple[int, ...] = (8, 5, 4, 2)
    hidden_size: int = 256


class CodecConfig(Struct, frozen=True):
    acoustic_model_config: Dac
    semantic_model_config: dict[str, Any]  # a HuBERT's, as transformers reads it
    sample_rate: int = 24_000
    semantic_sample_rate: int = 16_000
    downsample_factor: int = 320  # samples in one of HuBERT's frames
    codebook_size: int = 1024
    codebook_dim: int = 64
    kernel_size: int = 3
    unit_kernel_size: int = 3
    block_dilations: tuple[int, ...] = (1, 1)
    channel_ratios: tuple[Literal[1], ...] = (1, 1)
    strides: tuple[Literal[1], ...] = (1, 1)

    @property
    def hop(self) -> int:
        return math.prod(self.acoustic_model_config.downsampling_ratios)

    @property
    def semantic_width(self) -> int:
        return self.semantic_model_config.get("hidden_size", 768)

    @property
    def width(self) -> int:
        return self.acoustic_model_config.hidden_size + self.semantic_width
