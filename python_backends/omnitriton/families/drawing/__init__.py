"""The families that draw, and what they share. A checkpoint's model_index.json picks one.

As with the others, making a family loads no torch.
"""

from omnitriton.families.checkpoint import Checkpoint
from omnitriton.families.drawing.family import DrawFamily
from omnitriton.settings import Settings


def load(settings: Settings) -> DrawFamily:
    assert settings.image_model
    return DrawFamily(settings, Checkpoint(settings.image_model, settings.dummy))
