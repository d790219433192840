"""Model families. Each is a folder that supplies its stages' workers; a checkpoint's config picks it.

Importing a family's package, and making its `Family`, loads no torch: workers are imported when they are asked for.
"""

from omnitriton.errors import SetupError
from omnitriton.families.cascade import Cascade
from omnitriton.families.checkpoint import Checkpoint
from omnitriton.families.family import Family
from omnitriton.families.qwen3_omni import Qwen3Omni
from omnitriton.settings import Settings

FAMILIES: tuple[type[Family], ...] = (Cascade, Qwen3Omni)


def load(settings: Settings) -> Family:
    checkpoint = Checkpoint(settings.model, settings.dummy)
    kind = checkpoint.json("config.json").get("model_type")
    for family in FAMILIES:
        if kind in family.model_types:
            return family(settings, checkpoint)
    known = ", ".join(kind for family in FAMILIES for kind in family.model_types)
    raise SetupError(f"{settings.model} has the model_type {kind!r}; the supported ones are {known}")
