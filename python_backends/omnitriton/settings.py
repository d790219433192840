"""The settings: config.pbtxt parameters, each of which an `OMNITRITON_<KEY>` variable overrides."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from omnitriton.errors import SetupError
from omnitriton.parameters import DrawParameters, Parameters
from omnitriton.topology import LINE_OF, LINES

Positive = Annotated[int, msgspec.Meta(ge=1)]
Seconds = Annotated[float, msgspec.Meta(gt=0)]

# The keys that may differ from stage to stage.
SPLITS = {  # these only ever do, and only in these stages
    "tensor_parallel_size": ("thinker", "talker", "ar", "dit"),
    "enable_expert_parallel": ("thinker", "talker", "ar", "dit"),
    "cfg_parallel_size": ("dit",),
    "ulysses_degree": ("dit",),
}
PER_STAGE = (
    *(*SPLITS, "devices", "num_replicas", "dtype", "load_format", "step_timeout", "enforce_eager"),
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "max_cache_tokens", "enable_prefix_caching"),
)


class Limits(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    max_streams: Positive = 1024
    max_waiting_streams: Positive | None = None
    max_idle_seconds: Seconds = 60
    max_request_bytes: Positive = 1 << 30
    max_json_depth: Annotated[int, msgspec.Meta(ge=2, le=500)] = 100
    max_prompt_characters: Positive = 1_000_000
    max_speech_characters: Positive = 8_000_000
    max_media_files: Positive = 256
    max_media_seconds: Seconds = 3600
    max_input_pixels: Positive = 128_000_000
    max_image_pixels: Positive = 4_194_304
    max_inference_steps: Positive = 200
    max_video_frames: Positive = 257


class Settings(Limits, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """All models of a repository hold the same settings, so each stage can work out the others' share of a card."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # empty in a repository that only draws
    speech_model: str | None = None
    image_model: str | None = None
    transcriber: str = "openai/whisper-base"
    piper_voices: str = "en_US-ljspeech-medium"
    voice_aliases: str = ""
    data_dir: str | None = None
    log_requests: bool = False
    load_format: Literal["auto", "dummy"] = "auto"
    device: str = "auto"
    devices: Annotated[str, msgspec.Meta(pattern=r"^( *\d+ *(, *\d+ *)*)?$")] = ""  # for each replica, its ranks'
    num_replicas: Annotated[int, msgspec.Meta(ge=1, le=64)] = 1
    replica: Annotated[int, msgspec.Meta(ge=0)] = 0  # which of them this model is
    tensor_parallel_size: Positive = 1
    enable_expert_parallel: bool = False
    cfg_parallel_size: Annotated[int, msgspec.Meta(ge=1, le=2)] = 1
    ulysses_degree: Positive = 1
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    step_timeout: Seconds | None = None
    max_model_len: Positive = 32_768
    max_num_seqs: Positive | None = None
    max_num_batched_tokens: Positive | None = None
    max_cache_tokens: Positive | None = None
    enable_prefix_caching: bool = True
    enforce_eager: bool = False
    loras: str = ""
    enable_kv_hand_over: bool = True
    vae_use_tiling: bool = False
    enable_cpu_offload: bool = False
    dit_quantization: Literal["none", "fp8"] = "none"
    cache_backend: Literal["none", "cache_dit"] = "none"
    # These three are JSON objects.
    stages: str = "{}"  # for a stage's name, its own values of the keys in PER_STAGE
    default_sampling_parameters: str = "{}"  # under a request's own
    default_draw_parameters: str = "{}"

    def __post_init__(self) -> None:
        if not all(alias and target for alias, target in self.aliases.items()):
            raise ValueError("voice_aliases: expected pairs such as alloy=ryan,echo=my_clone")
        if not all(name and file for name, file in self.lora_files.items()):
            raise ValueError("loras: expected pairs such as ink=/models/ink.safetensors,fast=org/repository")
        for stage, own in self.by_stage.items():
            if stage not in LINE_OF or own.keys() - PER_STAGE:
                raise ValueError(f"stages: {', '.join(LINE_OF)} may each set {', '.join(PER_STAGE)}")
            for key in own.keys() & SPLITS.keys():
                if stage not in SPLITS[key] and own[key] not in (0, 1):
                    raise ValueError(f"{key}: the {stage} cannot be split that way; {', '.join(SPLITS[key])} can")
        msgspec.json.decode(self.default_sampling_parameters, type=Parameters)
        msgspec.json.decode(self.default_draw_parameters, type=DrawParameters)

    @property
    def by_stage(self) -> dict[str, dict[str, Any]]:
        return msgspec.json.decode(self.stages, type=dict[str, dict[str, Any]])

    def of(self, stage: str) -> "Settings":
        """With the stage's own values in force. `of` on the result still gives any other stage's."""
        each = self.by_stage
        if not (own := each.get(stage)):
            return self
        shared = {key: getattr(self, key) for key in own}
        stages = msgspec.json.encode({name: shared | each.get(name, {}) for name in LINE_OF}).decode()
        return parse(msgspec.structs.asdict(self) | own | {"stages": stages})

    @property
    def ranks(self) -> int:
        """Processes in one copy of the stage."""
        return self.tensor_parallel_size * self.cfg_parallel_size * self.ulysses_degree

    def copies(self, stage: str) -> int:
        return self.of(stage).num_replicas if getattr(self, LINE_OF[stage]) else 1

    def replicas(self, stage: str) -> int:
        """Of the chains that pass this stage. A stage with fewer copies than that is shared among them."""
        return max(map(self.copies, LINES[LINE_OF[stage]].stages))

    def patience(self, stage: str) -> float:
        """Seconds for one step. That of a large video can take minutes."""
        return self.of(stage).step_timeout or (120 if LINE_OF[stage] == "model" else 1800)

    @property
    def aliases(self) -> dict[str, str]:
        return _pairs(self.voice_aliases)

    @property
    def lora_files(self) -> dict[str, str]:
        return _pairs(self.loras)

    @property
    def sequences(self) -> int:
        return self.max_num_seqs or 64

    @property
    def voice_folder(self) -> Path:
        usual = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "omnitriton")
        return Path(self.data_dir or usual).expanduser() / "voices"

    @property
    def dummy(self) -> bool:
        return self.load_format == "dummy"


def _pairs(text: str) -> dict[str, str]:
    pairs = (pair.partition("=") for pair in text.split(",") if pair.strip())
    return {name.strip(): value.strip() for name, _, value in pairs}


VARIABLES = {key: f"OMNITRITON_{key.upper()}" for key in Settings.__struct_fields__ if key not in (*SPLITS, "replica")}


def from_environment() -> dict[str, str]:
    return {key: os.environ[variable] for key, variable in VARIABLES.items() if os.environ.get(variable)}


def parse(values: Mapping[str, Any]) -> Settings:
    try:
        return msgspec.convert(values, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"bad setting: {error}") from None
