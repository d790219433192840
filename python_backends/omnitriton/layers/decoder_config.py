"""A decoder's shape under transformers' names, for checkpoints whose configs transformers cannot read. No torch."""

from dataclasses import dataclass
from typing import Any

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
    """For a decoder with routed experts and a shared one in every layer."""

    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    shared_expert_intermediate_size: int
    norm_topk_prob: bool
