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

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    speech_model: str | None = None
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

    def __post_init__(self) -> None:
        if not all(alias and target for alias, target in self.aliases.items()):
            raise ValueError("voice_aliases: expected pairs such as alloy=ryan,echo=my_clone")

    @property
    def aliases(self) -> dict[str, str]:
        pairs = (pair.partition("=") for pair in self.voice_aliases.split(",") if pair.strip())
        return {alias.strip(): target.strip() for alias, _, target in pairs}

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


VARIABLES = {key: f"OMNITRITON_{key.upper()}" for key in Settings.__struct_fields__}


def from_environment() -> dict[str, str]:
    return {key: os.environ[variable] for key, variable in VARIABLES.items() if os.environ.get(variable)}


def parse(values: Mapping[str, str]) -> Settings:
    try:
        return msgspec.convert(values, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"bad setting: {error}") from None
