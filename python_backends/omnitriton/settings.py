"""The stages' settings: config.pbtxt parameters, each of which an `OMNITRITON_<KEY>` variable overrides."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from omnitriton.errors import SetupError

Positive = Annotated[int, msgspec.Meta(ge=1)]


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """All stages of a repository hold the same settings, so each can work out the others' share of a card."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # empty in a repository that only draws
    speech_model: str | None = None
    image_model: str | None = None
    transcriber: str = "openai/whisper-base"
    piper_voices: str = "en_US-ljspeech-medium"
    voice_aliases: str = ""
    data_dir: str | None = None
    load_format: Literal["auto", "dummy"] = "auto"
    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    max_model_len: Positive = 32_768
    max_num_seqs: Positive | None = None
    max_num_batched_tokens: Positive | None = None
    max_cache_tokens: Positive | None = None
    enable_prefix_caching: bool = True
    enforce_eager: bool = False
    max_image_pixels: Positive = 4_194_304
    max_inference_steps: Positive = 200
    max_video_frames: Positive = 257
    loras: str = ""
    vae_use_tiling: bool = False
    enable_cpu_offload: bool = False
    dit_quantization: Literal["none", "fp8"] = "none"
    cache_backend: Literal["none", "cache_dit"] = "none"

    def __post_init__(self) -> None:
        if not all(alias and target for alias, target in self.aliases.items()):
            raise ValueError("voice_aliases: expected pairs such as alloy=ryan,echo=my_clone")
        if not all(name and file for name, file in self.lora_files.items()):
            raise ValueError("loras: expected pairs such as ink=/models/ink.safetensors,fast=org/repository")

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


VARIABLES = {key: f"OMNITRITON_{key.upper()}" for key in Settings.__struct_fields__}


def from_environment() -> dict[str, str]:
    return {key: os.environ[variable] for key, variable in VARIABLES.items() if os.environ.get(variable)}


def parse(values: Mapping[str, str]) -> Settings:
    try:
        return msgspec.convert(values, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"bad setting: {error}") from None
