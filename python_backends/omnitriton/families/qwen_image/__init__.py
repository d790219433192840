"""Qwen-Image, Edit and Edit-Plus: a vision-language model reads the prompt, and a joint-attention DiT draws."""

from omnitriton.families.drawing.family import DrawFamily
from omnitriton.worker import Worker

PLAIN, EDIT, EDIT_PLUS = "QwenImagePipeline", "QwenImageEditPipeline", "QwenImageEditPlusPipeline"


class QwenImage(DrawFamily):
    name, pipelines = "qwen_image", (PLAIN, EDIT, EDIT_PLUS)
    fp8_weights = r"transformer\..*(attn\.to_(q|k|v|out)|img_mlp)"

    @property
    def inputs(self) -> list[str]:
        return ["image"] if self.pipeline == EDIT_PLUS else ["image", "mask"]

    def held_by(self, stage: str) -> list[str]:
        return {"ar": ["text_encoder", "vae"], "dit": ["transformer"], "vae": ["vae"]}[stage]

    def ar(self) -> Worker:
        from omnitriton.families.qwen_image.reading import QwenReader

        return QwenReader(self.open_parts())

    def dit(self) -> Worker:
        from omnitriton.families.qwen_image.dit import QwenDit

        return QwenDit(self.open_parts())
