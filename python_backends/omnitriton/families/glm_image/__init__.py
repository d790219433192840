"""GLM-Image: a language model on our engine writes a picture's tokens, and a DiT paints them."""

from typing import TYPE_CHECKING

from omnitriton.engine.memory import Need
from omnitriton.errors import SetupError
from omnitriton.families.drawing.family import DrawFamily
from omnitriton.worker import Worker

if TYPE_CHECKING:
    from omnitriton.layers.device import Device

WRITER = "vision_language_encoder"


class GlmImage(DrawFamily):
    name, pipelines = "glm_image", ("GlmImagePipeline",)

    @property
    def inputs(self) -> list[str]:
        return ["image"]

    def held_by(self, stage: str) -> list[str]:
        return {"ar": [WRITER, "text_encoder", "vae"], "dit": ["transformer"], "vae": ["vae"]}[stage]

    def stays(self, part: str) -> bool:
        return part == WRITER or super().stays(part)

    def needs(self, device: "Device") -> dict[str, Need]:
        needs, text = super().needs(device), self.open_parts(device).config(WRITER).text_config
        width = text.num_key_value_heads * text.hidden_size // text.num_attention_heads
        return needs | {"ar": Need(needs["ar"].fixed, text.num_hidden_layers * 2 * width * device.dtype.itemsize)}

    def ar(self) -> Worker:
        from omnitriton.families.glm_image.writing import GlmWriter

        if self.settings.ranks > 1 or self.settings.enable_expert_parallel:
            raise SetupError("GLM-Image's ar cannot be split: leave it on one device, and split the dit")
        return GlmWriter(self.open_parts())

    def dit(self) -> Worker:
        from omnitriton.families.glm_image.dit import GlmDit

        return GlmDit(self.open_parts())
