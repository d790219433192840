"""The settings that a launch uses: the command line beats the deploy file, which beats the environment."""

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from omnitriton.families import registry
from omnitriton.launch.deploy_file import Deploy
from omnitriton.protocol import settings
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.settings import SPLITS, Settings
from omnitriton.protocol.topology import IMAGE_CHAIN, SPEECH_CHAIN, STAGES

logger = logging.getLogger(__name__)


def resolve(models: Sequence[str] = (), deploy_file: Path | None = None, **flags: Any) -> Settings:
    """Paths become absolute, since Triton may run elsewhere."""
    files = [Path(name) for name in models if is_deploy_file(name)] + ([deploy_file] if deploy_file else [])
    if len(files) > 1:
        raise SetupError("expected one deploy file at most")
    values: dict[str, Any] = settings.from_environment()
    flags = {key: value for key, value in flags.items() if value}
    splits = {key: flags.pop(key) for key in SPLITS if key in flags}
    quantization = flags.pop("quantization", None)
    deploy = Deploy(files[0], _platform((values | flags).get("device", "auto"))) if files else None
    values |= deploy.settings if deploy else {}
    if values.get("model") and registry.settings_for(values["model"]) == {"image_model"}:
        values["image_model"] = values.pop("model")
    values |= _by_setting([name for name in models if not is_deploy_file(name)]) | flags
    if (
        values.get("model")
        and not values.get("image_model")
        and "image_model" in registry.settings_for(values["model"])
    ):
        values["image_model"] = values["model"]  # it both chats and generates images
    if values.get("image_model") and "speech_model" not in values and not values.get("llm_url"):
        values.setdefault("model", "")  # an image model alone does not bring the cascade with it
    chosen = _located(settings.parse(values))
    staged = deploy.staged(first_chain(chosen) if deploy.numbered else ()) if deploy else {}
    if deploy and deploy.ignored:
        logger.warning("%s: ignored, since they mean nothing here: %s", files[0], ", ".join(deploy.ignored))
    each = chosen.by_stage
    for stage, own in staged.pop("stages", {}).items():
        each[stage] = each.get(stage, {}) | {key: value for key, value in own.items() if key not in flags}
    for key, value in splits.items():
        for stage in split_stages(chosen) if "thinker" in SPLITS[key] else SPLITS[key]:
            each.setdefault(stage, {})[key] = value
    if quantization and chosen.model:
        each.setdefault(first_chain(chosen)[0], {})["quantization"] = quantization
    elif quantization:
        staged["dit_quantization"] = quantization
    if chosen.dit_quantization != "none" and not chosen.image_model:
        logger.warning("There is no DiT to quantise. For a thinker or a talker, set quantization under stages.")
    more = {key: _encoded(value) for key, value in staged.items() if value != {} and key not in flags}
    return with_stages(settings.parse(msgspec.structs.asdict(chosen) | more), each)


def with_stages(chosen: Settings, each: dict[str, dict[str, Any]]) -> Settings:
    stages = {stage: own for stage, own in each.items() if own}
    chosen = settings.parse(msgspec.structs.asdict(chosen) | {"stages": _encoded(stages)})
    for stage in stages:
        chosen.of(stage)  # which checks its values
    return chosen


def is_deploy_file(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def first_chain(chosen: Settings) -> tuple[str, ...]:
    """The first model's longest, as vLLM-Omni counts stages: without the encoder."""
    if not chosen.model:
        return IMAGE_CHAIN.stages
    family = registry.family_of("thinker", chosen)
    return family.numbered_stages or (STAGES[1:] if "chat" in family.capabilities.fronts else SPEECH_CHAIN.stages)


def split_stages(chosen: Settings) -> tuple[str, ...]:
    """Those that hold the first model's largest decoder."""
    first = first_chain(chosen)[0]
    return registry.family_of(first, chosen).split_stages or (first,)


def gpu_count() -> int:
    """An upper bound that needs no torch."""
    return 0 if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else len([*Path("/dev").glob("nvidia[0-9]*")])


def _platform(device: str) -> str:
    return ("cuda" if gpu_count() else "cpu") if device == "auto" else device.partition(":")[0]


def _encoded(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, dict) else value


def _located(chosen: Settings) -> Settings:
    return msgspec.structs.replace(
        chosen,
        model=_absolute(chosen.model),
        speech_model=chosen.speech_model and _absolute(chosen.speech_model),
        image_model=chosen.image_model and _absolute(chosen.image_model),
        adapter=chosen.adapter and _absolute(chosen.adapter),
        speech_adapter=chosen.speech_adapter and _absolute(chosen.speech_adapter),
        loras=",".join(f"{name}={_absolute(file)}" for name, file in chosen.lora_files.items()),
        transcriber=_absolute(chosen.transcriber),
        audio_tokenizer=chosen.audio_tokenizer and _absolute(chosen.audio_tokenizer),
        llm_tokenizer=chosen.llm_tokenizer and _absolute(chosen.llm_tokenizer),
        pronunciations=chosen.pronunciations and _absolute(chosen.pronunciations),
        piper_voices=",".join(_absolute(name.strip()) for name in chosen.piper_voices.split(",")),
        data_dir=chosen.data_dir and str(Path(chosen.data_dir).expanduser().absolute()),
    )


def _by_setting(checkpoints: list[str]) -> dict[str, str]:
    """Each checkpoint under its setting."""
    image_models = [name for name in checkpoints if registry.settings_for(name) == {"image_model"}]
    others = [name for name in checkpoints if name not in image_models]
    if len(others) > 2 or len(image_models) > 1:
        raise SetupError("expected one model, or a chat model and a speech model, and one image or video model at most")
    return dict(
        [*zip(("model", "speech_model"), others, strict=False), *(("image_model", name) for name in image_models)]
    )


def _absolute(name: str) -> str:
    return str(Path(name).absolute()) if name and Path(name).exists() else name
