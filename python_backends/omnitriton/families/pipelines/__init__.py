"""Any other diffusers pipeline. It runs whole in the dit stage; the other two check requests and write files."""

from functools import cached_property
from typing import Any

from omnitriton.families.base import Family, StageSpec
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.memory import MemoryNeed
from omnitriton.protocol.lazy import lazy
from omnitriton.protocol.messages import Capabilities
from omnitriton.protocol.settings import Settings
from omnitriton.stages.diffusion.checkpoint import (
    INDEX,
    component_classes,
    components_need,
    diffusion_capabilities,
    download_components,
    pipeline_class,
    refuse_tensor_parallelism,
)

PipelineClasses = lazy("omnitriton.families.pipelines.classes:PipelineClasses")


def _whole_pipeline_need(family: Family, device: Any) -> MemoryNeed:
    """Under `gpu_memory` a step may take no more than this, and a video's has several times a picture's tokens."""
    need = components_need("dit", offloaded=component_classes(family.checkpoint))(family, device)
    is_tight = family.settings.gpu_memory and "video" in family.capabilities.fronts
    return need._replace(working=2 * need.working) if is_tight else need


class Pipelines(Family):
    stages = {
        "ar": StageSpec(lazy("omnitriton.families.pipelines.preprocessing:PipelinePreprocessor")),
        "dit": StageSpec(lazy("omnitriton.families.pipelines.dit:PipelineWorker"), _whole_pipeline_need),
        "vae": StageSpec(lazy("omnitriton.stages.diffusion.output:FileWorker")),
    }

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return bool(pipeline_class(checkpoint))

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        refuse_tensor_parallelism(checkpoint, settings)

    @cached_property
    def pipeline_classes(self) -> Any:
        """It imports diffusers, so it waits until it is needed."""
        return PipelineClasses(self.checkpoint.json(INDEX))

    @cached_property
    def capabilities(self) -> Capabilities:  # type: ignore[override]
        classes = self.pipeline_classes
        return diffusion_capabilities("diffusers", self.settings, classes.inputs, classes.medium, classes.needs_picture)

    def download(self) -> None:
        download_components(self.checkpoint)
