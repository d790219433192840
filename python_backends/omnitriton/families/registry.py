"""The table of families, to which entry points add, and which of them fills each stage."""

import logging
from contextlib import suppress
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from msgspec.structs import asdict, replace

from omnitriton.families.bagel import Bagel
from omnitriton.families.base import Family, Refusal
from omnitriton.families.cascade import Cascade
from omnitriton.families.cosyvoice3 import CosyVoice3
from omnitriton.families.dreamid import DreamID
from omnitriton.families.fish_speech import FishSpeech
from omnitriton.families.glm_image import GlmImage
from omnitriton.families.hunyuan_image import HunyuanImage
from omnitriton.families.mammoth import Mammoth
from omnitriton.families.mimo_audio import MimoAudio
from omnitriton.families.ming_flash import MingFlash
from omnitriton.families.ming_tts import MingTTS
from omnitriton.families.omnivoice import OmniVoice
from omnitriton.families.pipelines import Pipelines
from omnitriton.families.qwen2_5_omni import Qwen25Omni
from omnitriton.families.qwen3_omni import Qwen3Omni
from omnitriton.families.qwen3_tts import Qwen3TTS
from omnitriton.families.qwen_image import QwenImage
from omnitriton.families.remote_llm import RemoteCascade
from omnitriton.families.smolvlm import SmolVlm
from omnitriton.families.voxcpm import VoxCPM
from omnitriton.families.voxtral_tts import VoxtralTTS
from omnitriton.families.whisper import Whisper
from omnitriton.loading.adapter import Adapter
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.memory_plan import ECONOMIES, MemoryPlan
from omnitriton.loading.quantization_config import read_quantization_config
from omnitriton.protocol.errors import NO_IMAGE_MODEL, ONLY_AN_IMAGE_MODEL, SetupError
from omnitriton.protocol.messages import Capabilities
from omnitriton.protocol.settings import Settings
from omnitriton.protocol.topology import CHAIN_OF, SETTING_OF
from omnitriton.stages.diffusion.checkpoint import INDEX
from omnitriton.stages.worker import Worker

logger = logging.getLogger(__name__)

ENTRY_POINTS = "omnitriton.families"
FAMILIES: tuple[type[Family], ...] = (  # the first that recognises a checkpoint serves it
    CosyVoice3,
    VoxCPM,
    MingFlash,
    MingTTS,
    OmniVoice,
    FishSpeech,
    VoxtralTTS,
    MimoAudio,
    Cascade,
    SmolVlm,
    Qwen3Omni,
    Qwen3TTS,
    Qwen25Omni,
    Whisper,
    Bagel,
    Mammoth,
    DreamID,
    HunyuanImage,
    QwenImage,
    GlmImage,
    Pipelines,
)
ABSENT = {"model": ONLY_AN_IMAGE_MODEL, "image_model": NO_IMAGE_MODEL}


class Vacant(Family):
    """Stands in where a setting names no checkpoint."""

    capabilities = Capabilities(family="", model="", fronts=[], inputs=[], outputs=[], voices=[])

    def __init__(self) -> None:
        self.stages = {}

    def download(self) -> None:
        pass

    def refusal(self, stage: str) -> Worker:
        return Refusal(ABSENT[SETTING_OF[stage]])


def load(settings: Settings, setting: str = "model") -> Family:
    """The family of the checkpoint that `setting` names: `model` or `image_model`."""
    name = getattr(settings, setting)
    if not name:
        return Vacant()
    if setting == "model" and settings.llm_url:
        return _around_remote_llm(settings)
    checkpoint = Checkpoint(name, settings.dummy)
    family = _recognise(checkpoint, setting)
    if family in FAMILIES:
        _check_quantised(checkpoint, settings, setting)
    if setting != "model":
        return _checked(family(settings, checkpoint), settings)
    if not settings.speech_model:
        return _adapted(_checked(family(settings, checkpoint), settings), settings)
    if not issubclass(family, Cascade):
        raise SetupError(f"{name} takes no second model: give a chat model first, and a speech model after it")
    speaker = _speaker(settings, settings.speech_model, settings.speech_adapter)
    return _adapted(_checked(family(settings, checkpoint, speaker), settings), settings)


def _check_quantised(checkpoint: Checkpoint, settings: Settings, setting: str) -> None:
    config = read_quantization_config(checkpoint)
    if not config or setting != "model":
        return
    if settings.adapter:
        instead = "name its 16-bit original, and set quantization"
        raise SetupError(f"adapter: it cannot be merged into {checkpoint.name}, which is quantised: {instead}")
    if config.reorders and settings.of("thinker").tensor_parallel_size > 1:
        raise SetupError(f"tensor_parallel_size: {checkpoint.name} is quantised with desc_act, and cannot be split")


def _checked(family: Family, settings: Settings) -> Family:
    for stage in family.float16_overflows:
        if settings.of(stage).dtype == "float16":
            raise SetupError(f"dtype: the {stage} of {family.checkpoint.name} overflows float16; use bfloat16")
    return family


def _adapted(family: Family, settings: Settings) -> Family:
    if settings.adapter and not family.takes_adapter:
        raise SetupError(f"adapter: {settings.model} takes none; chat models, Qwen3-TTS and the Omni models do")
    if settings.adapter:
        family.adapter = Adapter(Checkpoint(settings.adapter, settings.dummy))
    return family


def _around_remote_llm(settings: Settings) -> Family:
    """The one checkpoint that is named, if any, is the speech model."""
    named = [name for name in (settings.model, settings.speech_model) if name and name != Settings().model]
    if len(named) > 1:
        raise SetupError(f"llm_url takes the place of {settings.model}: name only a speech model")
    if settings.adapter and settings.model not in named:
        raise SetupError("adapter: the LLM at llm_url cannot take one here")
    adapter = settings.adapter or settings.speech_adapter
    return RemoteCascade(settings, _speaker(settings, named[0], adapter) if named else None)


def _speaker(settings: Settings, name: str, adapter: str | None) -> Family:
    no_llm: dict[str, Any] = {"llm_url": None, "llm_model": None, "llm_tokenizer": None, "llm_extra_body": "{}"}
    return load(replace(settings, model=name, speech_model=None, adapter=adapter, speech_adapter=None, **no_llm))


def family_of(stage: str, settings: Settings) -> Family:
    """With the stage's own settings in force."""
    if stage not in SETTING_OF:
        raise SetupError(f"stage: expected one of {', '.join(SETTING_OF)}, not {stage!r}")
    return load(settings.of(stage), SETTING_OF[stage])


def memory_plan(settings: Settings, assumed: bool = False) -> MemoryPlan:
    load_once = cache(load)
    return MemoryPlan(settings, lambda stage: load_once(settings.of(stage), SETTING_OF[stage]).need(stage), assumed)


def fitted(settings: Settings, assumed: bool = False) -> Settings:
    """With as few `ECONOMIES` as leave room under `gpu_memory`. What the operator has set stays."""
    unset = {key for key, value in asdict(Settings()).items() if getattr(settings, key) == value}
    plan_of = cache(lambda settings: memory_plan(settings, assumed))
    for setting, positions, changes in ECONOMIES if settings.gpu_memory else ():
        own = {key: value for key, value in changes.items() if key in unset}
        if own and getattr(settings, setting) and not plan_of(settings).fits(positions):
            with suppress(SetupError):  # a family may refuse it
                load(replace(settings, **own), setting)
                settings = replace(settings, **own)
    return settings


def build_worker(stage: str, settings: Settings) -> Worker:
    settings = fitted(settings)
    return family_of(stage, settings).worker(stage, memory_plan(settings))


def download(settings: Settings) -> None:
    for chain in CHAIN_OF.values():
        family_of(chain.stages[0], settings).download()


def settings_for(name: str) -> set[str]:
    """Those whose stages a checkpoint fills. One that cannot be read is a `model`, for the stages to report."""
    with suppress(SetupError):
        checkpoint = Checkpoint(name)
        for family in (*_installed(), *FAMILIES):
            if family.recognises(checkpoint):
                return _settings_of(family)
    return {"model"}


def _settings_of(family: type[Family]) -> set[str]:
    return {SETTING_OF[stage] for stage in family.stages}


def _recognise(checkpoint: Checkpoint, setting: str) -> type[Family]:
    """Other packages' families are asked first, so that one may claim a checkpoint that looks like one of ours."""
    families = [family for family in (*_installed(), *FAMILIES) if setting in _settings_of(family)]
    for family in families:
        if family.recognises(checkpoint):
            return family
    if setting == "image_model":
        checkpoint.json(INDEX)  # which says what is missing
    try:
        cause = f"{checkpoint.name} has the model_type {checkpoint.json('config.json').get('model_type')!r}"
    except SetupError as error:
        cause = str(error)
    known = ", ".join(kind for family in families for kind in family.model_types)
    diffusion = (
        "for pictures and video, DreamID-Omni, HunyuanImage-3.0 or a diffusers pipeline with its model_index.json"
    )
    raise SetupError(f"{cause}; the supported ones are {known}; and {diffusion}")


def _installed() -> list[type[Family]]:
    """A broken package must not stop every other model from loading."""
    found = []
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            family = entry.load()
            if not issubclass(family, Family):
                raise TypeError("it is not a Family")
            if unknown := family.stages.keys() - SETTING_OF:
                raise ValueError(f"there is no stage {unknown.pop()!r}; choose from {', '.join(SETTING_OF)}")
            found.append(family)
        except Exception as error:
            logger.warning("the family %s (%s) cannot be loaded: %r", entry.name, entry.value, error)
    return found
