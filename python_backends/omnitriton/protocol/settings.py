"""The settings: config.pbtxt parameters, each of which an `OMNITRITON_<KEY>` variable overrides."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import msgspec

from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.parameters import DiffusionParameters, Parameters
from omnitriton.protocol.topology import CHAIN_OF, SAMPLE_RATE, SETTING_OF, chains_for

Positive = Annotated[int, msgspec.Meta(ge=1)]
Seconds = Annotated[float, msgspec.Meta(gt=0)]

# The keys that may differ from stage to stage.
SPLITS = {  # these only ever do, and only in these stages
    "tensor_parallel_size": ("thinker", "talker", "ar", "dit"),
    "enable_expert_parallel": ("thinker", "talker", "ar", "dit"),
    "cfg_parallel_size": ("dit",),
    "ulysses_degree": ("dit",),
}
QUANTISED_STAGES = ("thinker", "talker")  # that take `quantization`
PER_STAGE = (
    *(*SPLITS, "quantization", "devices", "num_replicas", "dtype", "load_format", "step_timeout", "enforce_eager"),
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "max_cache_tokens", "enable_prefix_caching"),
)
UNITS = {"gib": 1 << 30, "mib": 1 << 20, "gb": 10**9, "mb": 10**6}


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
    """A repository's settings, which are frozen, so any thread may read them. All its models hold the same ones, so
    each stage can work out the others' share of a GPU.
    """

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # empty in a repository with only an image model
    speech_model: str | None = None
    image_model: str | None = None
    served_model_name: str | None = None  # what clients call the first model
    transcriber: str = "openai/whisper-base"
    llm_url: str | None = None  # of a thinker that is served elsewhere. `model` may then name a speech model
    llm_model: str | None = None  # its name there
    llm_tokenizer: str | None = None  # the checkpoint with its chat template, if it is in a Triton
    llm_timeout: Seconds = 60  # for which it may write nothing
    piper_voices: str = "en_US-ljspeech-medium"
    voice_aliases: str = ""
    pronunciations: str | None = None  # a file
    spoken_system_prompt: str = "auto"  # the family's; "none"; or a text
    ref_audio_silence: Annotated[float, msgspec.Meta(ge=0, le=5)] = 0.5  # seconds
    trim_silence: bool = True
    data_dir: str | None = None
    log_requests: bool = False
    load_format: Literal["auto", "dummy"] = "auto"
    device: str = "auto"
    devices: Annotated[str, msgspec.Meta(pattern=r"^( *\d+ *(, *\d+ *)*)?$")] = ""  # for each replica, its ranks'
    num_replicas: Annotated[int, msgspec.Meta(ge=1, le=64)] = 1
    replica: Annotated[int, msgspec.Meta(ge=0)] = 0  # which of them this model is
    chains: str = ""  # the ensembles that `build` wrote, with commas between. Empty in a whole repository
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
    encoder_cache_bytes: Annotated[int, msgspec.Meta(ge=0)] = 1 << 30
    flow_cache_bytes: Annotated[int, msgspec.Meta(ge=0)] = 2 << 30
    image_pixel_budget: Positive = 1 << 21  # these two are what a chat's media are scaled down to
    video_pixel_budget: Positive = 1 << 24  # over all the frames that are kept
    loras: str = ""
    enable_kv_hand_over: bool = True
    vae_use_tiling: bool = False
    enable_cpu_offload: bool = False
    dit_quantization: Literal["none", "fp8"] = "none"
    cache_backend: Literal["none", "cache_dit"] = "none"
    # These four are JSON objects.
    llm_extra_body: str = "{}"  # more keys for every request to that thinker
    stages: str = "{}"  # for a stage's name, its own values of the keys in PER_STAGE
    default_sampling_parameters: str = "{}"  # under a request's own
    default_draw_parameters: str = "{}"
    # LoRA adapters of `model` and `speech_model`, which are merged as those load.
    adapter: str | None = None
    speech_adapter: str | None = None
    quantization: Literal["none", "fp8", "int8"] = "none"  # of a stage's decoder, as it loads
    gpu_memory: str | None = None  # of each card, for all our processes together
    audio_tokenizer: str | None = None  # of a model that has one in a checkpoint of its own

    def __post_init__(self) -> None:
        if not all(alias and target for alias, target in self.aliases.items()):
            raise ValueError("voice_aliases: expected pairs such as alloy=ryan,echo=my_clone")
        if not all(name and file for name, file in self.lora_files.items()):
            raise ValueError("loras: expected pairs such as ink=/models/ink.safetensors,fast=org/repository")
        if (self.adapter and not self.model) or (self.speech_adapter and not self.speech_model):
            raise ValueError("adapter needs a model, and speech_adapter a speech_model; an image model takes loras")
        for stage, own in self.by_stage.items():
            if stage not in SETTING_OF or own.keys() - PER_STAGE:
                raise ValueError(f"stages: {', '.join(SETTING_OF)} may each set {', '.join(PER_STAGE)}")
            for key in own.keys() & SPLITS.keys():
                if stage not in SPLITS[key] and own[key] not in (0, 1):
                    raise ValueError(f"{key}: the {stage} cannot be split that way; {', '.join(SPLITS[key])} can")
            if own.get("quantization", "none") != "none" and stage not in QUANTISED_STAGES:
                raise ValueError(f"quantization: the {stage} takes none; the thinker and the talker do")
        if self.gpu_memory is not None and not self.gpu_bytes:
            raise ValueError(f"gpu_memory: expected a size such as 20GiB or 7500MiB, not {self.gpu_memory!r}")
        if msgspec.json.decode(self.default_sampling_parameters, type=Parameters).sample_rate != SAMPLE_RATE:
            raise ValueError("sample_rate: only a request may set it, since a caller who names none expects 24000")
        msgspec.json.decode(self.default_draw_parameters, type=DiffusionParameters)
        self._check_llm()

    def _check_llm(self) -> None:
        """No error shows the URL, in which a key may have been put."""
        if (self.llm_extra or self.llm_model or self.llm_tokenizer) and not self.llm_url:
            raise ValueError("llm_url: llm_model, llm_tokenizer and llm_extra_body mean nothing without it")
        if not self.llm_url:
            return
        url = urlsplit(self.llm_url)
        if "@" in self.llm_url or url.query or url.fragment:
            raise ValueError("llm_url: clients can read it, so it takes no user or query; set OMNITRITON_LLM_API_KEY")
        if url.scheme not in ("http", "https", "grpc") or not url.hostname or url.port == 0:
            raise ValueError("llm_url: expected a base URL such as https://HOST/v1, or a Triton's grpc://HOST:PORT")
        if self.llm_in_triton and (url.path.strip("/") or not url.port):
            raise ValueError("llm_url: expected grpc://HOST:PORT, with the model's name in llm_model")
        if not self.llm_model:
            raise ValueError("llm_model: name the model that llm_url serves")
        if self.llm_in_triton != bool(self.llm_tokenizer):
            raise ValueError("llm_tokenizer: a grpc:// LLM, and no other, needs the checkpoint with its chat template")
        if not self.model:
            raise ValueError("llm_url: this server has only an image model; name a speech model too")

    @property
    def gpu_bytes(self) -> int | None:
        size = re.fullmatch(
            rf"([0-9]{{1,9}}(?:\.[0-9]+)?) *({'|'.join(UNITS)})", (self.gpu_memory or "").strip().lower()
        )
        return int(float(size[1]) * UNITS[size[2]]) if size else None

    @property
    def llm_in_triton(self) -> bool:
        return urlsplit(self.llm_url or "").scheme == "grpc"

    @property
    def llm_extra(self) -> dict[str, Any]:
        try:
            return msgspec.json.decode(self.llm_extra_body, type=dict[str, Any])
        except msgspec.DecodeError as error:
            raise ValueError(f"llm_extra_body: {error}") from None

    @property
    def by_stage(self) -> dict[str, dict[str, Any]]:
        return msgspec.json.decode(self.stages, type=dict[str, dict[str, Any]])

    def of(self, stage: str) -> "Settings":
        """With the stage's own values in force. `of` on the result still gives any other stage's."""
        each = self.by_stage
        if not (own := each.get(stage)):
            return self
        shared = {key: getattr(self, key) for key in own}
        stages = msgspec.json.encode({name: shared | each.get(name, {}) for name in SETTING_OF}).decode()
        return parse(msgspec.structs.asdict(self) | own | {"stages": stages})

    @property
    def ranks(self) -> int:
        """Processes in one copy of the stage."""
        return self.tensor_parallel_size * self.cfg_parallel_size * self.ulysses_degree

    def copies(self, stage: str) -> int:
        return self.of(stage).num_replicas if getattr(self, SETTING_OF[stage]) else 1

    def replicas(self, stage: str) -> int:
        """Of the chains that pass this stage. A stage with fewer copies than that is shared among them."""
        return max(map(self.copies, CHAIN_OF[SETTING_OF[stage]].stages))

    def unbuilt(self, fronts: Mapping[str, list[str]]) -> str | None:
        """A setting whose checkpoint needs chains that `build` did not write. `fronts` are of those that answer."""
        built = set(self.chains.split(","))
        for setting in CHAIN_OF if self.chains else ():
            needed = {chain.name for chain in chains_for(fronts.get(setting, ()))}
            if needed - built or (getattr(self, setting) and setting not in fronts):
                return setting
        return None

    def patience(self, stage: str) -> float:
        """Seconds for one step. That of a large video can take minutes."""
        return self.of(stage).step_timeout or (120 if SETTING_OF[stage] == "model" else 1800)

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


BUILT = ("replica", "chains")  # only `build` sets these
STAGED = (*SPLITS, "quantization")  # only `stages` sets these
VARIABLES = {key: f"OMNITRITON_{key.upper()}" for key in Settings.__struct_fields__ if key not in (*STAGED, *BUILT)}


def from_environment() -> dict[str, str]:
    return {key: os.environ[variable] for key, variable in VARIABLES.items() if os.environ.get(variable)}


def parse(values: Mapping[str, Any]) -> Settings:
    try:
        return msgspec.convert(values, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"bad setting: {error}") from None
