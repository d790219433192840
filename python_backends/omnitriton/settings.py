"""The stages' settings: config.pbtxt parameters, each of which an `OMNITRITON_<KEY>` variable overrides."""

import os
from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec

from omnitriton.errors import SetupError

Positive = Annotated[int, msgspec.Meta(ge=1)]


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """All stages of a repository hold the same settings, so each can work out the others' share of a card."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    transcriber: str = "openai/whisper-base"
    piper_voices: str = "en_US-ljspeech-medium"
    load_format: Literal["auto", "dummy"] = "auto"
    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    max_model_len: Positive = 32_768
    max_num_seqs: Positive = 64
    max_num_batched_tokens: Positive | None = None
    max_cache_tokens: Positive | None = None
    enable_prefix_caching: bool = True
    enforce_eager: bool = False

    @property
    def dummy(self) -> bool:
        return self.load_format == "dummy"


VARIABLES = {key: f"OMNITRITON_{key.upper()}" for key in Settings.__struct_fields__}


def from_environment() -> dict[str, str]:
    return {key: os.environ[variable] for key, variable in VARIABLES.items() if os.environ.get(variable)}


def parse(values: Mapping[str, str]) -> Settings:
    try:
        return msgspec.convert(values, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"bad setting: {error}") from None
