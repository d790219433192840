"""The pipeline classes that can run a checkpoint's parts, and what each of them takes."""

import inspect
from typing import Any

from omnitriton.protocol.errors import RequestError, SetupError
from omnitriton.protocol.lazy import lazy
from omnitriton.protocol.messages import Medium
from omnitriton.stages.diffusion.components import find_class

auto = lazy("diffusers.pipelines.auto_pipeline")

# Our inputs, and the arguments that pipelines take them as.
ARGUMENTS = {"image": ("image", "reference_images"), "mask": ("mask_image", "mask"), "video": ("video",)}


def defaults(kind: Any) -> dict[str, Any]:
    """Of every argument of a pipeline's call. A required one has `inspect.Parameter.empty`."""
    return {name: each.default for name, each in inspect.signature(kind.__call__).parameters.items()}


def argument(kind: Any, name: str) -> str | None:
    return next((each for each in ARGUMENTS[name] if each in defaults(kind)), None)


class PipelineClasses:
    def __init__(self, index: dict[str, Any]) -> None:
        own = find_class("diffusers", index["_class_name"])
        if not {"prompt", "generator", "output_type"} <= defaults(own).keys():
            raise SetupError(f"{own.__name__} does not draw from a prompt")
        self.medium: Medium = "video" if "num_frames" in defaults(own) else "image"
        self.kinds = [own, *_siblings(own, index, self.medium)]
        self.inputs = [name for name in ARGUMENTS if any(argument(kind, name) for kind in self.kinds)]
        self.needs_picture = _needs_picture(own)

    def choose(self, **given: object) -> Any:
        """The first that takes every input that is given."""
        names = [name for name, value in given.items() if value]
        for kind in self.kinds:
            if all(argument(kind, name) for name in names):
                if "image" not in names and _needs_picture(kind):
                    raise RequestError("image", "this model starts from a picture: send one")
                return kind
        raise RequestError(names[-1], f"this model does not take {' and '.join(names)} together")


def _needs_picture(kind: Any) -> bool:
    return defaults(kind).get("image") is inspect.Parameter.empty or "ImageToVideo" in kind.__name__


def _siblings(own: Any, index: dict[str, Any], medium: Medium) -> list[Any]:
    if own.__name__ == "LTX2Pipeline":
        return [find_class("diffusers", "LTX2ImageToVideoPipeline")]
    if own.__name__ == "WanPipeline" and index.get("expand_timesteps"):  # Wan 2.2's TI2V
        return [find_class("diffusers", "WanImageToVideoPipeline")]
    if medium == "video":
        return []
    names = [name for name, kind in auto.AUTO_TEXT2IMAGE_PIPELINES_MAPPING.items() if kind is own]
    tables = auto.AUTO_IMAGE2IMAGE_PIPELINES_MAPPING, auto.AUTO_INPAINT_PIPELINES_MAPPING
    return [table[name] for table in tables for name in names if name in table]
