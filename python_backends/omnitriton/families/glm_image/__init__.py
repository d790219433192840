"""GLM-Image: a language model on our engine writes a picture's tokens, and a DiT paints them."""

from typing import TYPE_CHECKING

from omnitriton.engine.memory import GIB, Need
from omnitriton.families.drawing.family import DrawFamily
from omnitriton.worker import Worker

if TYPE_CHECKING:
    from omnitriton.layers.device import Device

WRITER = "vision_language_encoder"
CACHE = 2 * GIB  # about 40 pictures of a megapixel at once


class GlmImage(DrawFamily):
    name, pipelines = "glm_image", ("GlmImagePipeline",)

    @property
    def inputs(self) -> list[str]:
        return ["image"]

    def held_by(self, stage: str) -> list[str]:
        return {"ar": [WRITER, "text_encoder", "vae"], "dit": ["transformer"], "vae": ["vae"]}[stage]

    def needs(self, device: "Device") -> dict[str, Need]:
        needs = super().needs(device)
        return needs | {"ar": Need(needs["ar"].fixed + CACHE)}

    def ar(self) -> Worker:
        from omnitriton.families.glm_image.writing import GlmWriter

        return GlmWriter(self.open_parts())

    def dit(self) -> Worker:
        from omnitriton.families.glm_image.dit import GlmDit

        return GlmDit(self.open_parts())
