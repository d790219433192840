"""Qwen3-TTS's two config.json files. transformers does not know them. Defaults are the published values."""

from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.errors import SetupError

CODEC_FOLDER = "speech_tokenizer"


class Body(Struct, kw_only=True):
    """What `Decoder` reads. A speech prompt has no images, so its three rotary axes are always equal."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int = 0
    head_dim: int | None = None
    hidden_act: str = "silu"
    attention_bias: bool = False
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000

    @property
    def rope_parameters(self) -> dict[str, Any]:
        return {"rope_theta": self.rope_theta}


class Talker(Body, kw_only=True):
    code_predictor_config: Body
    num_code_groups: int
    text_hidden_size: int
    text_vocab_size: int
    codec_bos_id: int
    codec_eos_token_id: int
    codec_pad_id: int
    codec_think_id: int
    codec_nothink_id: int
    codec_think_bos_id: int
    codec_think_eos_id: int
    codec_language_id: dict[str, int] | None = None
    spk_id: dict[str, int] | None = None
    spk_is_dialect: dict[str, str | bool] | None = None

    @property
    def speakers(self) -> dict[str, int]:
        return {name.lower(): code for name, code in (self.spk_id or {}).items()}


class SpeakerEncoder(Struct):
    mel_dim: int = 128
    enc_dim: int = 1024
    enc_channels: tuple[int, ...] = (512, 512, 512, 512, 1536)
    enc_kernel_sizes: tuple[int, ...] = (5, 3, 3, 3, 1)
    enc_dilations: tuple[int, ...] = (1, 2, 3, 4, 1)
    enc_attention_channels: int = 128
    enc_res2net_scale: int = 8
    enc_se_channels: int = 128


class Config(Struct):
    talker_config: Talker
    tts_model_type: Literal["custom_voice", "voice_design", "base"]
    tokenizer_type: Literal["qwen3_tts_tokenizer_12hz"] = "qwen3_tts_tokenizer_12hz"
    tts_model_size: str | None = None
    speaker_encoder_config: SpeakerEncoder | None = None
    assistant_token_id: int = 77091
    im_start_token_id: int = 151644
    im_end_token_id: int = 151645
    tts_pad_token_id: int = 151671
    tts_bos_token_id: int = 151672
    tts_eos_token_id: int = 151673


class CodecDecoder(Body, kw_only=True):
    hidden_size: int = 512
    intermediate_size: int = 1024
    num_hidden_layers: int = 8
    num_attention_heads: int = 16
    num_key_value_heads: int = 16
    rms_norm_eps: float = 1e-5
    sliding_window: int = 72
    codebook_size: int = 2048
    codebook_dim: int = 512
    num_quantizers: int = 16
    latent_dim: int = 1024
    decoder_dim: int = 1536
    upsample_rates: tuple[int, ...] = (8, 5, 4, 3)
    upsampling_ratios: tuple[int, ...] = (2, 2)


class CodecEncoder(Struct):
    """Mimi's."""

    num_filters: int = 64
    kernel_size: int = 7
    residual_kernel_size: int = 3
    last_kernel_size: int = 3
    num_residual_layers: int = 1
    dilation_growth_rate: int = 2
    compress: int = 2
    upsampling_ratios: tuple[int, ...] = (8, 6, 5, 4)
    hidden_size: int = 512
    intermediate_size: int = 2048
    num_hidden_layers: int = 8
    num_attention_heads: int = 8
    head_dim: int | None = None
    norm_eps: float = 1e-5
    rope_theta: float = 10_000
    codebook_size: int = 2048
    codebook_dim: int = 256
    num_semantic_quantizers: int = 1
    hidden_act: Literal["gelu"] = "gelu"
    pad_mode: Literal["constant"] = "constant"
    use_causal_conv: bool = True
    use_conv_shortcut: bool = False
    attention_bias: bool = False

    def __post_init__(self) -> None:
        if not self.use_causal_conv or self.use_conv_shortcut or self.attention_bias:
            raise ValueError("expected use_causal_conv, and neither use_conv_shortcut nor attention_bias")

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


class CodecConfig(Struct):
    decoder_config: CodecDecoder = field(default_factory=lambda: CodecDecoder(head_dim=64))
    encoder_config: CodecEncoder = field(default_factory=CodecEncoder)


def read_configs(checkpoint: Checkpoint) -> tuple[Config, CodecConfig]:
    codec = checkpoint.json(f"{CODEC_FOLDER}/config.json", required=not checkpoint.dummy)
    try:
        return msgspec.convert(checkpoint.json("config.json"), Config), msgspec.convert(codec, CodecConfig)
    except msgspec.ValidationError as error:
        raise SetupError(f"{checkpoint.name} has a config that is not supported: {error}") from None
