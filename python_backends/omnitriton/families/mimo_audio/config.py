"""The config.json of MiMo-Audio's language model, and that of its audio tokenizer. No torch."""

from itertools import accumulate
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from omnitriton.layers.decoder_config import DecoderConfig
from omnitriton.protocol.errors import SetupError

MELS_A_FRAME = 4  # a frame is one code of each codebook, and a patch is `group_size` frames
MOST_PASSES = 15  # of the patch decoder, which fit one page of its cache

NoWindow = tuple[Literal[-1], Literal[-1]] | None


class Config(Struct, frozen=True, kw_only=True):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int = 128
    max_position_embeddings: int
    rms_norm_eps: float
    rope_theta: float
    rope_scaling: None = None
    quantization_config: None = None
    group_size: int
    speech_vocab_size: str  # these three have a number for each codebook, with hyphens between
    speech_zeroemb_idx: str
    delay_pattern: str
    local_dim: int
    local_layers: int
    local_attn_heads: int
    local_ffn_dim: int
    input_local_layers: int
    input_local_dim: int | None = None
    input_full_attention: Literal[True]

    def __post_init__(self) -> None:
        if _numbers(self.speech_vocab_size) != [size + 1 for size in self.codebooks]:
            raise ValueError("speech_zeroemb_idx must be the last of each codebook's ids")
        if len(self.delays) != len(self.codebooks) or self.passes > MOST_PASSES:
            raise ValueError(f"delay_pattern needs a delay for each codebook, and {MOST_PASSES} passes at most")
        if self.input_local_dim not in (None, self.local_dim):
            raise ValueError("input_local_dim must equal local_dim")

    @property
    def codebooks(self) -> list[int]:
        """Their sizes."""
        return _numbers(self.speech_zeroemb_idx)

    @property
    def delays(self) -> list[int]:
        return _numbers(self.delay_pattern)

    @property
    def passes(self) -> int:
        return self.group_size + max(self.delays)

    @property
    def patch_codes(self) -> int:
        return self.group_size * len(self.codebooks)

    @property
    def backbone(self) -> DecoderConfig:
        heads = self.num_attention_heads, self.num_key_value_heads, self.head_dim
        return self._decoder(self.hidden_size, self.intermediate_size, self.num_hidden_layers, *heads)

    @property
    def patch_encoder(self) -> DecoderConfig:
        return self._decoder(self.local_dim, 4 * self.local_dim, self.input_local_layers, *[self.local_attn_heads] * 2)

    @property
    def patch_decoder(self) -> DecoderConfig:
        return self._decoder(self.local_dim, self.local_ffn_dim, self.local_layers, *[self.local_attn_heads] * 2)

    def _decoder(
        self, width: int, inner: int, layers: int, heads: int, kv_heads: int, head: int | None = None
    ) -> DecoderConfig:
        return DecoderConfig(
            hidden_size=width,
            intermediate_size=inner,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            head_dim=head,
            rms_norm_eps=self.rms_norm_eps,
            rope_parameters={"rope_theta": self.rope_theta},
        )


class Stack(NamedTuple):
    """One of the audio tokenizer's three transformers, as `audio_layers` takes it."""

    d_model: int
    encoder_ffn_dim: int
    encoder_layers: int
    encoder_attention_heads: int
    rope_theta: float
    activation_function: str = "gelu"


class TokenizerConfig(Struct, frozen=True, kw_only=True):
    sampling_rate: int
    nfft: int
    window_size: int
    hop_length: int
    n_mels: int
    fmin: float = 0
    fmax: float | None = None
    d_model: int
    encoder_layers: int
    encoder_attention_heads: int
    encoder_ffn_dim: int
    encoder_skip_layer_id: int
    decoder_layers: int
    decoder_attention_heads: int
    decoder_ffn_dim: int
    vocoder_dim: int
    vocoder_intermediate_dim: int
    vocoder_num_layers: int
    vocoder_attention_heads: int
    vocoder_attn_window_size: tuple[int, int]  # how far a row sees back, and ahead
    codebook_size: list[int]
    rope_theta: float = 10_000
    # The rest are as published, or the checkpoint is refused.
    avg_pooler: Literal[2]
    kernel_size: Literal[3] = 3
    stride_size: Literal[2] = 2
    decoder_kernel_size: Literal[3] = 3
    decoder_stride_size: Literal[2] = 2
    encoder_causal: Literal[False] = False
    decoder_causal: Literal[True] = True
    encoder_attn_window_size: NoWindow = None
    decoder_attn_window_size: NoWindow = None
    activation_function: Literal["gelu"] = "gelu"
    ln_type: Literal["LayerNorm"] = "LayerNorm"
    rope_type: Literal["default"] = "default"
    vocoder_padding: Literal["same"] = "same"

    def cut_to(self, config: Config) -> "TokenizerConfig":
        """With only the codebooks that the language model uses."""
        if self.codebook_size[: len(config.codebooks)] != config.codebooks:
            raise SetupError(f"audio_tokenizer: its first codebooks are not the model's, which are {config.codebooks}")
        return replace(self, codebook_size=config.codebooks)

    @property
    def frame_samples(self) -> int:
        return MELS_A_FRAME * self.hop_length

    @property
    def frame_seconds(self) -> float:
        return self.frame_samples / self.sampling_rate

    @property
    def encoder(self) -> Stack:
        sizes = self.d_model, self.encoder_ffn_dim, self.encoder_layers, self.encoder_attention_heads
        return Stack(*sizes, self.rope_theta)

    @property
    def decoder(self) -> Stack:
        sizes = self.d_model, self.decoder_ffn_dim, self.decoder_layers, self.decoder_attention_heads
        return Stack(*sizes, self.rope_theta)

    @property
    def vocoder(self) -> Stack:
        sizes = self.vocoder_dim, self.vocoder_intermediate_dim, self.vocoder_num_layers, self.vocoder_attention_heads
        return Stack(*sizes, self.rope_theta)


def first_rows(sizes: list[int]) -> list[int]:
    """Of tables that are laid end to end."""
    return [*accumulate(sizes[:-1], initial=0)]


def _numbers(text: str) -> list[int]:
    return [int(each) for each in text.split("-")]
