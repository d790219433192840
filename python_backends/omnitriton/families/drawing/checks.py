"""What a drawing may ask for. All of it is checked in the first stage, before any denoising."""

import math
from collections.abc import Collection

from msgspec.structs import replace
from PIL import Image

from omnitriton import media
from omnitriton.errors import RequestError
from omnitriton.messages import Attachment, Capabilities, Drawing
from omnitriton.parameters import DrawParameters
from omnitriton.settings import Settings

LONGEST_SIDE = 8192
MOST_PICTURES = 16
DRAWS = ("temperature", "top_k", "top_p", "repetition_penalty")
ALWAYS = ("seed", "width", "height", "num_inference_steps", "lora", "lora_scale")
# A client's usual value for a key that the model lacks is let through, if it asks for nothing.
HARMLESS: dict[str, tuple[object, ...]] = {
    "guidance_scale": (0, 1),
    "true_cfg_scale": (0, 1),
    "negative_prompt": ("", " "),
    "n": (1,),
}
HARMLESS |= {"min_tokens": (0,), "ignore_eos": (False,)}


def refuse(key: str, problem: str) -> RequestError:
    return RequestError(f"sampling_parameters.{key}", problem)


def check_drawing(drawing: Drawing, able: Capabilities) -> None:
    if drawing.medium not in able.fronts:
        raise RequestError("model", f"{able.model} makes no {drawing.medium}: call {able.fronts[0]}")
    for name, given in ("image", drawing.images), ("mask", drawing.mask), ("video", drawing.video):
        if given and name not in able.inputs:
            raise RequestError(name, f"{able.model} takes only {' and '.join(able.inputs)}")
    if drawing.mask and not (drawing.video if drawing.medium == "video" else drawing.images):
        raise RequestError("mask", f"a mask needs the {drawing.medium} that it covers")
    if (drawing.parameters.width is None) != (drawing.parameters.height is None):
        raise refuse("width", "give both width and height, or neither")


def check_keys(parameters: DrawParameters, taken: Collection[str]) -> None:
    """Refuses a key that would otherwise be ignored."""
    usual = DrawParameters()
    for key in DrawParameters.__struct_fields__:
        value = getattr(parameters, key)
        if key not in (*ALWAYS, *taken) and value not in (getattr(usual, key), *HARMLESS.get(key, ())):
            raise refuse(key, f"has no meaning for this model and input, which take {', '.join([*ALWAYS, *taken])}")


def filled(given: DrawParameters, size: tuple[int, int], steps: int, **usual: float | None) -> DrawParameters:
    """With a model's defaults in its gaps."""
    usual |= {"width": size[0], "height": size[1], "num_inference_steps": steps}
    return replace(given, **{key: value for key, value in usual.items() if getattr(given, key) is None})


def check_limits(parameters: DrawParameters, settings: Settings, multiple: int = 1, shortest: int = 1) -> None:
    """For parameters whose gaps are filled."""
    width, height = parameters.width or 0, parameters.height or 0
    if width * height > settings.max_image_pixels:
        limit = f"the limit is {settings.max_image_pixels} (max_image_pixels)"
        raise refuse("width", f"{width}x{height} is {width * height} pixels, and {limit}: ask for a smaller size")
    least = max(multiple, shortest)
    for key, side in ("width", width), ("height", height):
        if side % multiple or not least <= side <= LONGEST_SIDE:
            near = min(max(round(side / multiple) * multiple, least), LONGEST_SIDE)
            rule = f"must be a multiple of {multiple} from {least} to {LONGEST_SIDE}"
            raise refuse(key, f"{rule}, such as {near}, not {side}")
    for key, setting in ("num_inference_steps", "max_inference_steps"), ("num_frames", "max_video_frames"):
        if (count := getattr(parameters, key) or 0) > getattr(settings, setting):
            raise refuse(key, f"{count} is too many: the limit is {getattr(settings, setting)} ({setting})")
    if parameters.lora and parameters.lora not in settings.lora_files:
        choice = f"choose from {', '.join(settings.lora_files)}" if settings.lora_files else "this server has none"
        raise refuse("lora", f"there is no adapter {parameters.lora!r}; {choice}")
    if parameters.lora_scale is not None and not parameters.lora:
        raise refuse("lora_scale", "needs a lora")
    if parameters.strength and parameters.strength * (parameters.num_inference_steps or 0) < 1:
        raise refuse("strength", "leaves no step to take: raise it, or num_inference_steps")


def read_pictures(files: list[Attachment], most: int, slimmest: int = 32) -> list[Image.Image]:
    if len(files) > most:
        raise RequestError("image", f"there are {len(files)} pictures, and this model takes {most} at most")
    pictures = []
    for file in files:
        pictures.append(picture := media.read_image(file))
        if max(picture.size) > slimmest * min(picture.size):
            raise RequestError(file.field, f"one side may be {slimmest} times the other at most, not {picture.size}")
    return pictures


def shaped_like(picture: Image.Image, area: int, multiple: int = 32) -> tuple[int, int]:
    """The size with about this area that has the picture's proportions."""
    width = math.sqrt(area * picture.width / picture.height)
    return max(round(width / multiple), 1) * multiple, max(round(area / width / multiple), 1) * multiple
