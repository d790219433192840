"""VoxCPM's config.json. What it leaves out has the makers' default, which may differ between the two versions."""

import math
from typing import ClassVar, Literal

from msgspec import Struct

from omnitriton.layers.decoder_config import STRETCHED, DecoderConfig
from omnitriton.loading.checkpoint import Checkpoint

MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
VAE_FILES = ("audiovae.safetensors", "audiovae.pth")


class LongRope(Struct, frozen=True):
    long_factor: list[float]
    short_factor: list[float]
    original_max_position_embeddings: int


class Stack(Struct, frozen=True):
    """A transformer that is otherwise like the language model."""

    hidden_dim: int = 1024
    ffn_dim: int = 4096
    num_heads: int = 16
    num_layers: int = 4
    kv_channels: int | None = None
    dit_mean_mode: Literal[False] = False


class LanguageModel(Struct, frozen=True):
    hidden_size: int
    intermediate_size: int
    max_position_embeddings: int
    num_attention_heads: int
    num_hidden_layers: int
    num_key_value_heads: int
    rms_norm_eps: float
    rope_scaling: LongRope
    rope_theta: float
    vocab_size: int
    scale_emb: float
    scale_depth: float
    use_mup: bool = True
    kv_channels: int | None = None
    no_rope: Literal[False] = False

    def stack(self, layers: int) -> Stack:
        return Stack(self.hidden_size, self.intermediate_size, self.num_attention_heads, layers, self.kv_channels)

    def decoder(self, stack: Stack) -> DecoderConfig:
        """The makers choose LongRoPE's factors once, by the longest context."""
        rope = self.rope_scaling
        trained = rope.original_max_position_embeddings
        stretch = self.max_position_embeddings / trained
        return DecoderConfig(
            hidden_size=stack.hidden_dim,
            intermediate_size=stack.ffn_dim,
            num_hidden_layers=stack.num_layers,
            num_attention_heads=stack.num_heads,
            num_key_value_heads=self.num_key_value_heads,
            head_dim=stack.kv_channels,
            rms_norm_eps=self.rms_norm_eps,
            rope_parameters={
                "rope_type": STRETCHED,
                "rope_theta": self.rope_theta,
                "factors": rope.long_factor if stretch > 1 else rope.short_factor,
                "attention_factor": math.sqrt(1 + math.log(stretch) / math.log(trained)),
            },
        )

    def branch_scale(self, stack: Stack) -> float:
        return self.scale_depth / math.sqrt(stack.num_layers) if self.use_mup else 1


class Vae(Struct, frozen=True):
    encoder_dim: int = 128
    encoder_rates: tuple[int, ...] = (2, 5, 8, 8)
    latent_dim: int = 64
    decoder_dim: int = 1536
    decoder_rates: tuple[int, ...] = (8, 8, 5, 2)
    depthwise: Literal[True] = True
    use_noise_block: Literal[False] = False
    sample_rate: int = 16_000  # that its encoder takes
    sr_bin_boundaries: tuple[int, ...] | None = None

    @property
    def hop(self) -> int:
        return math.prod(self.encoder_rates)

    @property
    def output_rate(self) -> int:
        return self.sample_rate


class SecondVae(Vae, frozen=True):
    """Its decoder makes a higher rate than its encoder takes, and is told which."""

    decoder_dim: int = 2048
    decoder_rates: tuple[int, ...] = (8, 6, 5, 2, 2, 2)
    out_sample_rate: int = 48_000
    sr_bin_boundaries: tuple[int, ...] | None = (20_000, 30_000, 40_000)
    cond_type: Literal["scale_bias", "scale_bias_init"] = "scale_bias"
    cond_out_layer: Literal[False] = False

    @property
    def output_rate(self) -> int:
        return self.out_sample_rate


class Config(Struct, frozen=True):
    is_second: ClassVar[bool] = False

    lm_config: LanguageModel
    encoder_config: Stack
    dit_config: Stack
    audio_vae_config: Vae = Vae()
    patch_size: int = 2
    feat_dim: int = 64
    residual_lm_num_layers: int = 6
    residual_lm_no_rope: bool = False
    scalar_quantization_latent_dim: int = 256
    scalar_quantization_scale: int = 9
    quantization_config: None = None  # its tensors would be read without their scales
    dit_mean_mode: Literal[False] = False


class SecondConfig(Config, frozen=True):
    is_second: ClassVar[bool] = True

    audio_vae_config: SecondVae = SecondVae()
    patch_size: int = 4
    residual_lm_num_layers: int = 8
    scalar_quantization_latent_dim: int = 512


def read_config(checkpoint: Checkpoint) -> Config:
    is_second = str(checkpoint.json("config.json").get("architecture")).lower() == "voxcpm2"
    return checkpoint.config(SecondConfig if is_second else Config)
