"""GLM-Image: a language model on our engine generates a picture's tokens, and a DiT denoises from them."""

from omnitriton.families.base import Family, StageSpec, stages_in
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.lazy import lazy
from omnitriton.protocol.settings import Settings
from omnitriton.stages.diffusion.checkpoint import (
    components_need,
    diffusion_capabilities,
    download_components,
    pipeline_class,
    refuse_tensor_parallelism,
)

AR_MODEL = "vision_language_encoder"


class GlmImage(Family):
    stages = stages_in("omnitriton.families.glm_image.ar", "ar") | {
        "dit": StageSpec(
            lazy("omnitriton.families.glm_image.dit:GlmDit.build"), components_need("dit", [], ["transformer"])
        ),
        "vae": StageSpec(lazy("omnitriton.stages.diffusion.vae:VaeWorker"), components_need("vae", ["vae"])),
    }

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return pipeline_class(checkpoint) == "GlmImagePipeline"

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        refuse_tensor_parallelism(checkpoint, settings)
        self.capabilities = diffusion_capabilities("glm_image", settings, ["image"])

    def download(self) -> None:
        download_components(self.checkpoint)
