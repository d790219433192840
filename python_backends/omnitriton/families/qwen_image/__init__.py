"""Qwen-Image, Edit and Edit-Plus: a vision-language model encodes the prompt, and a joint-attention DiT denoises."""

from omnitriton.families.base import Family, StageSpec
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.memory import GIB
from omnitriton.protocol.lazy import lazy
from omnitriton.protocol.settings import Settings
from omnitriton.stages.diffusion.checkpoint import (
    components_need,
    diffusion_capabilities,
    download_components,
    pipeline_class,
    refuse_tensor_parallelism,
)

PLAIN = "QwenImagePipeline"
EDIT = "QwenImageEditPipeline"
EDIT_PLUS = "QwenImageEditPlusPipeline"
FP8_WEIGHTS = r"transformer\..*(attn\.to_(q|k|v|out)|img_mlp)"
MODULATIONS = r"transformer\..*_mod\."


class QwenImage(Family):
    float16_overflows = ("dit",)
    stages = {
        "ar": StageSpec(
            lazy("omnitriton.families.qwen_image.text_encoder:QwenPromptWorker"),
            components_need("ar", ["vae"], ["text_encoder"], working=3 * GIB // 2),
        ),
        "dit": StageSpec(
            lazy("omnitriton.families.qwen_image.dit:QwenDit.build"),
            components_need("dit", [], ["transformer"], FP8_WEIGHTS, MODULATIONS, working=2 * GIB),
        ),
        "vae": StageSpec(lazy("omnitriton.stages.diffusion.vae:VaeWorker"), components_need("vae", ["vae"])),
    }

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return pipeline_class(checkpoint) in (PLAIN, EDIT, EDIT_PLUS)

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        refuse_tensor_parallelism(checkpoint, settings)
        inputs = ["image"] if pipeline_class(checkpoint) == EDIT_PLUS else ["image", "mask"]
        edits = pipeline_class(checkpoint) != PLAIN
        self.capabilities = diffusion_capabilities("qwen_image", settings, inputs, needs_picture=edits)

    def download(self) -> None:
        download_components(self.checkpoint)
