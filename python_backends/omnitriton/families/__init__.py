"""Model families. Each is a folder that supplies its stages' workers; a checkpoint's files pick it.

Importing a family's package, and making its `Family`, loads no torch: workers are imported when they are asked for.
"""

import logging
from importlib.metadata import entry_points

from msgspec.structs import replace

from omnitriton.errors import SetupError
from omnitriton.families.cascade import Cascade
from omnitriton.families.checkpoint import Checkpoint
from omnitriton.families.cosyvoice3 import CosyVoice3
from omnitriton.families.family import Family
from omnitriton.families.qwen2_5_omni import Qwen25Omni
from omnitriton.families.qwen3_omni import Qwen3Omni
from omnitriton.families.qwen3_tts import Qwen3TTS
from omnitriton.settings import Settings

logger = logging.getLogger(__name__)

FAMILIES: tuple[type[Family], ...] = (CosyVoice3, Cascade, Qwen3Omni, Qwen3TTS, Qwen25Omni)
ENTRY_POINTS = "omnitriton.families"


def load(settings: Settings) -> Family:
    checkpoint = Checkpoint(settings.model, settings.dummy)
    family = _family_of(checkpoint)
    if not settings.speech_model:
        return family(settings, checkpoint)
    if family is not Cascade:
        raise SetupError(
            f"{settings.model} takes no second model: give a chat model first, and a speech model after it"
        )
    return Cascade(settings, checkpoint, load(replace(settings, model=settings.speech_model, speech_model=None)))


def _family_of(checkpoint: Checkpoint) -> type[Family]:
    """Other packages' families are asked first, so that one may claim a checkpoint that looks like one of ours."""
    families = [*_installed(), *FAMILIES]
    for family in families:
        if family.recognises(checkpoint):
            return family
    try:
        cause = f"{checkpoint.name} has the model_type {checkpoint.json('config.json').get('model_type')!r}"
    except SetupError as error:
        cause = str(error)
    known = ", ".join(kind for family in families for kind in family.model_types)
    drawing = "for pictures and video, HunyuanImage-3.0 or a diffusers pipeline with its model_index.json"
    raise SetupError(f"{cause}; the supported ones are {known}; and {drawing}")


def _installed() -> list[type[Family]]:
    """A broken package must not stop every other model from loading."""
    found = []
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            if not issubclass(family := entry.load(), Family):
                raise TypeError("it is not a Family")
            found.append(family)
        except Exception as error:
            logger.warning("the family %s (%s) cannot be loaded: %r", entry.name, entry.value, error)
    return found
