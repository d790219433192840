"""The families that draw, and what they share. A checkpoint's model_index.json or config.json picks one.

As with the others, making a family loads no torch.
"""

from omnitriton.families.checkpoint import Checkpoint
from omnitriton.families.drawing.family import INDEX, DrawFamily
from omnitriton.settings import Settings


def load(settings: Settings) -> DrawFamily:
    from omnitriton.families.glm_image import GlmImage  # these import this package
    from omnitriton.families.hunyuan_image import HunyuanImage
    from omnitriton.families.pipelines import Pipelines
    from omnitriton.families.qwen_image import QwenImage

    assert settings.image_model
    checkpoint = Checkpoint(settings.image_model, settings.dummy)
    if HunyuanImage.serves(checkpoint):
        return HunyuanImage(settings, checkpoint)
    pipeline = checkpoint.json(INDEX).get("_class_name")
    family = next((each for each in (QwenImage, GlmImage) if pipeline in each.pipelines), Pipelines)
    return family(settings, checkpoint)
