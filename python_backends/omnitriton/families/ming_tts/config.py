"""Ming-omni-tts's config.json. What it leaves out has the makers' default."""

from dataclasses import asdict
from typing import Literal

from msgspec import Struct

from omnitriton.layers.decoder_config import DecoderConfig, ExpertsConfig, SavedDecoder
from omnitriton.loading.checkpoint import Checkpoint

SPEAKER_FILE = "campplus.onnx"
SPEAKER_WIDTH = 192


class RopeOnThreeAxes(Struct, frozen=True):
    """Without pictures, that is the plain kind."""

    type: Literal["3D"]


class BailingMoe(SavedDecoder, frozen=True, kw_only=True):
    num_experts: int
    num_experts_per_tok: int
    num_shared_experts: int
    moe_intermediate_size: int
    use_bias: Literal[False]
    use_qkv_bias: bool = False
    norm_topk_prob: bool = True
    first_k_dense_replace: Literal[0] = 0
    use_grouped_gemm: Literal[False] = False
    rms_norm_eps: float = 1e-5
    rope_scaling: RopeOnThreeAxes | None = None

    @property
    def decoder(self) -> DecoderConfig:
        return ExpertsConfig(
            **asdict(super().decoder),
            num_experts=self.num_experts,
            num_experts_per_tok=self.num_experts_per_tok,
            moe_intermediate_size=self.moe_intermediate_size,
            shared_expert_intermediate_size=self.num_shared_experts * self.moe_intermediate_size,
            norm_topk_prob=self.norm_topk_prob and self.num_experts_per_tok > 1,
        )


class Backbone(SavedDecoder, frozen=True, kw_only=True):
    use_sliding_window: Literal[True]
    sliding_window: int


class VaeEncoder(Struct, frozen=True):
    backbone: Backbone
    input_dim: int  # samples in a row
    latent_dim: int


class VaeDecoder(Struct, frozen=True):
    backbone: Backbone
    output_dim: int  # likewise
    latent_dim: int


class Vae(Struct, frozen=True):
    enc_kwargs: VaeEncoder
    dec_kwargs: VaeDecoder
    sample_rate: int
    patch_size: Literal[2, 4, 8]  # rows for each latent frame
    semantic_module_kwargs: None = None

    @property
    def hop(self) -> int:
        return self.patch_size * self.dec_kwargs.output_dim


class Blocks(Struct, frozen=True, kw_only=True):
    hidden_size: int
    depth: int
    num_heads: int = 16
    mlp_ratio: float = 4
    qk_norm: None = None
    pe_attn_head: None = None

    @property
    def decoder(self) -> DecoderConfig:
        return DecoderConfig(
            hidden_size=self.hidden_size,
            intermediate_size=int(self.hidden_size * self.mlp_ratio),
            num_hidden_layers=self.depth,
            num_attention_heads=self.num_heads,
            num_key_value_heads=self.num_heads,
            rms_norm_eps=1e-6,
            rope_parameters={"rope_theta": 10_000},
            hidden_act="gelu_pytorch_tanh",
            attention_bias=True,
        )


class Dit(Blocks, frozen=True, kw_only=True):
    patch_size: int
    history_patch_size: int | None = None

    @property
    def history(self) -> int:
        """In frames, as `patch_size` is."""
        return self.history_patch_size or self.patch_size


class Config(Struct, frozen=True):
    llm_config: SavedDecoder
    audio_tokenizer_config: Vae
    ditar_config: Dit
    aggregator_config: Blocks


class MoeConfig(Config, frozen=True):
    llm_config: BailingMoe


def read_config(checkpoint: Checkpoint) -> Config:
    return checkpoint.config(Config if checkpoint.json("config.json").get("model_type") == "dense" else MoeConfig)
