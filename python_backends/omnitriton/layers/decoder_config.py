"""A decoder's shape under transformers' names, for checkpoints whose configs transformers cannot read. No torch."""

from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

# A `rope_type`: LongRoPE with one list of `factors` for every length, and an `attention_factor`.
STRETCHED = "stretched"


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int | None = None
    rms_norm_eps: float
    rope_parameters: dict[str, Any]
    hidden_act: str = "silu"
    attention_bias: bool = False


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig(DecoderConfig):
    """For a decoder with routed experts and a shared one."""

    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    shared_expert_intermediate_size: int
    norm_topk_prob: bool
    mlp_only_layers: tuple[int, ...] = ()
    n_group: int = 1  # these three are for a `GroupedRouting`
    topk_group: int = 1
    routed_scaling_factor: float = 1


class SavedDecoder(Struct, frozen=True):
    """As a config file of transformers 4 has it."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int | None = None
    max_position_embeddings: int = 32_768
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    hidden_act: Literal["silu"] = "silu"

    @property
    def rope_parameters(self) -> dict[str, Any]:
        return {"rope_theta": self.rope_theta}

    @property
    def decoder(self) -> DecoderConfig:
        return DecoderConfig(
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            num_hidden_layers=self.num_hidden_layers,
            num_attention_heads=self.num_attention_heads,
            num_key_value_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            rms_norm_eps=self.rms_norm_eps,
            rope_parameters=self.rope_parameters,
        )
