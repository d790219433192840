"""Any other diffusers pipeline. It runs whole in the dit stage; the other two check requests and write files."""

from functools import cached_property
from typing import TYPE_CHECKING

from omnitriton.families.drawing.family import DrawFamily
from omnitriton.messages import Medium
from omnitriton.worker import Worker

if TYPE_CHECKING:
    from omnitriton.families.pipelines.variants import Variants


class Pipelines(DrawFamily):
    name = "diffusers"

    @cached_property
    def variants(self) -> "Variants":
        from omnitriton.families.pipelines.variants import Variants

        return Variants(self.index)

    @property
    def medium(self) -> Medium:
        return self.variants.medium

    @property
    def inputs(self) -> list[str]:
        return self.variants.inputs

    def held_by(self, stage: str) -> list[str]:
        return list(self.parts) if stage == "dit" else []

    def stays(self, part: str) -> bool:
        return not self.settings.enable_cpu_offload

    def ar(self) -> Worker:
        from omnitriton.families.pipelines.planning import Planner

        return Planner(self.open_parts(), self.variants)

    def dit(self) -> Worker:
        from omnitriton.families.pipelines.running import PipelineWorker

        return PipelineWorker(self.open_parts(), self.variants)

    def vae(self) -> Worker:
        from omnitriton.families.drawing.files import FileWorker

        return FileWorker(self.open_parts())
