"""What the published folder says about the model. Its Python files are never run."""

import ast
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct, field

from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.parameters import Sampling

Kind = TypeVar("Kind")
Task = Literal["image", "recaption", "think", "think_recaption"]

PER_LAYER = ("num_experts", "moe_topk", "moe_intermediate_size", "num_shared_expert")
ASSUMED = {  # switches that are the same in the base and Instruct checkpoints
    **dict.fromkeys(("use_qk_norm", "use_mixed_mlp_moe", "use_rotary_pos_emb", "norm_topk_prob"), True),
    **dict.fromkeys(("attention_bias", "mlp_bias", "group_limited_greedy", "moe_drop_tokens"), False),
    **dict.fromkeys(("cfg_distilled", "use_meanflow", "drop_think"), False),
    **{"moe_layer_num_skipped": 0, "patch_size": 1, "cond_token_attn_type": "joint_full", "cond_image_type": "vae_vit"},
}
SYSTEM_PROMPTS = "system_prompt.py"
BY_TASK = {"image": "en_vanilla", "recaption": "en_recaption", "think": "en_think_recaption"}


class VaeConfig(Struct, frozen=True):
    block_out_channels: tuple[int, ...]
    latent_channels: int
    layers_per_block: int
    ffactor_spatial: int
    ffactor_temporal: int
    scaling_factor: float
    shift_factor: float | None = None


class Config(Struct, frozen=True, kw_only=True):
    """config.json, under the names that `Decoder` reads."""

    vocab_size: int
    hidden_size: int
    hidden_act: str
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int = field(name="attention_head_dim")
    num_experts: int
    num_experts_per_tok: int = field(name="moe_topk")
    num_shared_expert: int
    moe_intermediate_size: int
    norm_topk_prob: bool = True
    max_position_embeddings: int
    rms_norm_eps: float
    rope_theta: float
    patch_embed_hidden_dim: int = 1024
    image_base_size: int = 1024
    vae: VaeConfig
    vit: dict[str, Any]
    vit_processor: dict[str, Any]
    vit_aligner: dict[str, Any]

    @property
    def shared_expert_intermediate_size(self) -> int:
        return self.num_shared_expert * self.moe_intermediate_size

    @property
    def rope_parameters(self) -> dict[str, Any]:
        """A head's frequencies belong to the row and the column in turn."""
        return {"rope_theta": self.rope_theta, "mrope_section": [self.head_dim // 4] * 2}


class Defaults(Struct, frozen=True):
    """generation_config.json."""

    sequence_template: Literal["pretrain", "instruct"] = "pretrain"
    bot_task: Task = "image"
    use_system_prompt: str | None = None
    diff_infer_steps: int = 50
    diff_guidance_scale: float = 5.0
    flow_shift: float = 3.0
    max_new_tokens: int = 2048
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    @property
    def instruct(self) -> bool:
        return self.sequence_template == "instruct"

    @property
    def sampling(self) -> Sampling:
        return Sampling(
            max_tokens=self.max_new_tokens,
            temperature=self.temperature * self.do_sample,
            top_p=self.top_p,
            top_k=self.top_k,
            repetition_penalty=self.repetition_penalty,
        )


def read_config(checkpoint: Checkpoint) -> Config:
    return _read(checkpoint, "config.json", Config)


def read_defaults(checkpoint: Checkpoint) -> Defaults:
    lacking = checkpoint.dummy and not checkpoint.has("generation_config.json")
    return Defaults() if lacking else _read(checkpoint, "generation_config.json", Defaults)


def _read(checkpoint: Checkpoint, file: str, kind: type[Kind]) -> Kind:
    values = checkpoint.json(file)
    for key, assumed in ASSUMED.items():
        if values.get(key, assumed) != assumed:
            served = "the base and Instruct checkpoints are served, and not the distilled one"
            raise SetupError(f"{checkpoint.name}: {file} sets {key} to {values[key]}; {served}")
    for key in PER_LAYER:
        if isinstance(each := values.get(key), list) and len(set(each)) == 1:
            values[key] = each[0]
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise SetupError(f"{checkpoint.name}: {file}: {error}") from None


def system_prompt(checkpoint: Checkpoint, defaults: Defaults, task: Task) -> str:
    """The makers keep these as string constants in a Python file, which is only parsed."""
    kind = BY_TASK.get(task) if defaults.use_system_prompt == "dynamic" else defaults.use_system_prompt
    if kind in (None, "None") or (checkpoint.dummy and not checkpoint.has(SYSTEM_PROMPTS)):
        return ""
    name = "unified_system_prompt_en" if kind == "en_unified" else f"t2i_system_prompt_{kind}"
    try:
        statements = ast.parse((checkpoint.folder / SYSTEM_PROMPTS).read_bytes()).body
    except (OSError, SyntaxError, ValueError) as error:
        raise SetupError(f"{checkpoint.name} has no readable {SYSTEM_PROMPTS}: {error}") from None
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(target)], ast.Constant(str(text))) if target == name:
                return text.strip()
    raise SetupError(f"{checkpoint.name}: {SYSTEM_PROMPTS} has no text {name}, which use_system_prompt asks for")
