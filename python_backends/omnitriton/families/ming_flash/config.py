"""Ming-flash-omni's config files. What they leave out has the makers' default."""

from dataclasses import asdict
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from omnitriton.families.ming_tts import config as ming_tts
from omnitriton.layers.decoder_config import DecoderConfig, ExpertsConfig, SavedDecoder
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.media.voice_store import canonical

TALKER = "talker"
TALKER_LLM = "talker/llm"
VAE = "talker/vae"
SPEAKER_FILE = f"{TALKER}/{ming_tts.SPEAKER_FILE}"
PRESETS_FILE = f"{TALKER}/data/voice_name.json"
ROTARY_AXES = (1, 2) * 12 + (0,) * 8  # row and column take turns at the fast rates, and time has the slow ones

PowerOfTwo = Literal[1, 2, 4, 8, 16, 32, 64, 128, 256, 512]


class VideoRope(Struct, frozen=True):
    type: Literal["video_rope"]


class Thinker(SavedDecoder, frozen=True, kw_only=True):
    num_experts: PowerOfTwo
    num_experts_per_tok: int
    num_shared_experts: int
    moe_intermediate_size: int
    router_type: Literal["MultiRouter"]
    rope_scaling: VideoRope
    use_bias: Literal[False]
    eos_token_id: int
    use_qkv_bias: Literal[False] = False
    use_interleaved_frame_timestamp: Literal[True] = True
    first_k_dense_replace: int = 0
    n_group: PowerOfTwo = 8
    topk_group: int = 4
    routed_scaling_factor: float = 2.5
    partial_rotary_factor: float = 0.5
    rms_norm_eps: float = 1e-5

    def __post_init__(self) -> None:
        width = self.head_dim or self.hidden_size // self.num_attention_heads
        if width * self.partial_rotary_factor != 2 * len(ROTARY_AXES):
            raise ValueError(f"{2 * len(ROTARY_AXES)} channels of each head must be rotated")

    @property
    def rope_parameters(self) -> dict[str, Any]:
        return super().rope_parameters | {"partial_rotary_factor": self.partial_rotary_factor, "axes": ROTARY_AXES}

    @property
    def decoder(self) -> DecoderConfig:
        return ExpertsConfig(
            **asdict(super().decoder),
            num_experts=self.num_experts,
            num_experts_per_tok=self.num_experts_per_tok,
            moe_intermediate_size=self.moe_intermediate_size,
            shared_expert_intermediate_size=self.num_shared_experts * self.moe_intermediate_size,
            norm_topk_prob=self.num_experts_per_tok > 1,
            mlp_only_layers=tuple(range(self.first_k_dense_replace)),
            n_group=self.n_group,
            topk_group=self.topk_group,
            routed_scaling_factor=self.routed_scaling_factor,
        )


class Vision(Struct, frozen=True):
    depth: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    out_hidden_size: int
    num_position_embeddings: int
    hidden_act: str = "gelu_pytorch_tanh"
    patch_size: int = 16
    spatial_merge_size: Literal[2] = 2
    temporal_patch_size: int = 2

    @property
    def deepstack_visual_indexes(self) -> tuple[int, ...]:
        """The file names some, whose mergers are saved and never used."""
        return ()


class Whisper(Struct, frozen=True):
    n_ctx: Annotated[int, Meta(multiple_of=2)]  # the most rows
    n_head: int
    n_layer: int
    n_mels: int
    n_state: int


class Audio(Struct, frozen=True):
    whisper_encoder_config: Whisper
    ds_kernel_size: Literal[3]
    ds_stride: Literal[2]
    norm_query_embeds: Literal[True]


class Config(Struct, frozen=True):
    llm_config: Thinker
    vision_config: Vision
    audio_config: Audio
    mlp_depth: Literal[2]


class _Talker(Struct, frozen=True):
    flowmodel: ming_tts.Blocks
    aggregator: ming_tts.Blocks
    patch_size: int
    history_patch_size: int
    steps: Literal[10]


class PresetClip(Struct, frozen=True):
    prompt_text: str
    prompt_wav_path: Annotated[str, Meta(pattern=r"^(?!/|.*\.\./)")]  # within the talker's folder

    @property
    def file(self) -> str:
        return f"{TALKER}/{self.prompt_wav_path.removeprefix('./')}"


def read_talker(checkpoint: Checkpoint) -> ming_tts.Config:
    """As Ming-omni-tts has it in one file."""
    talker = checkpoint.config(_Talker, f"{TALKER}/config.json")
    flow = structs.asdict(talker.flowmodel)
    return ming_tts.Config(
        checkpoint.config(SavedDecoder, f"{TALKER_LLM}/config.json"),
        checkpoint.config(ming_tts.Vae, f"{VAE}/config.json"),
        ming_tts.Dit(**flow, patch_size=talker.patch_size, history_patch_size=talker.history_patch_size),
        talker.aggregator,
    )


def read_presets(checkpoint: Checkpoint) -> dict[str, PresetClip]:
    if checkpoint.dummy or not checkpoint.has(PRESETS_FILE):
        return {}
    return {canonical(name): clip for name, clip in checkpoint.config(dict[str, PresetClip], PRESETS_FILE).items()}
