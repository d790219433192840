"""What a request for pictures or a video may ask for. The first stage checks it all, before any denoising."""

import math
from collections.abc import Collection

from msgspec.structs import replace
from PIL import Image

from omnitriton.media.image import read_image
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Attachment, Capabilities, DiffusionRequest
from omnitriton.protocol.parameters import DiffusionParameters
from omnitriton.protocol.settings import Settings
from omnitriton.stages.context import StageContext

LONGEST_SIDE = 8192
MOST_PICTURES = 16
SAMPLING_KEYS = ("temperature", "top_k", "top_p", "repetition_penalty")
ALWAYS = ("seed", "width", "height", "num_inference_steps", "lora", "lora_scale")
# A client's usual value for a key that the model lacks is let through, if it asks for nothing.
HARMLESS: dict[str, tuple[object, ...]] = {
    "guidance_scale": (0, 1),
    "guidance_scale_2": (0, 1),
    "true_cfg_scale": (0, 1),
    "image_guidance_scale": (0, 1),
    "ar_guidance_scale": (0, 1),
    "negative_prompt": ("", " "),
    "n": (1,),
    "min_tokens": (0,),
    "ignore_eos": (False,),
}


def refuse(key: str, problem: str) -> RequestError:
    return RequestError(f"sampling_parameters.{key}", problem)


def check_request(request: DiffusionRequest, capabilities: Capabilities) -> None:
    if request.medium not in capabilities.fronts:
        other = "image" if request.medium == "video" else "video"
        raise RequestError("model", f"{capabilities.model} makes no {request.medium}: call {other}")
    files = {"image": request.images, "mask": request.mask, "video": request.video, "audio": request.audio}
    for name, given in files.items():
        if given and name not in capabilities.inputs:
            raise RequestError(name, f"{capabilities.model} takes only {' and '.join(capabilities.inputs)}")
    if request.mask and not (request.video if request.medium == "video" else request.images):
        raise RequestError("mask", f"a mask needs the {request.medium} that it covers")
    if (request.parameters.width is None) != (request.parameters.height is None):
        raise refuse("width", "give both width and height, or neither")


def check_keys(parameters: DiffusionParameters, taken: Collection[str]) -> None:
    """Refuses a key that would otherwise be ignored."""
    usual = DiffusionParameters()
    for key in DiffusionParameters.__struct_fields__:
        value = getattr(parameters, key)
        if key not in (*ALWAYS, *taken) and value not in (getattr(usual, key), *HARMLESS.get(key, ())):
            raise refuse(key, f"has no meaning for this model and input, which take {', '.join([*ALWAYS, *taken])}")


def filled(given: DiffusionParameters, size: tuple[int, int], steps: int, **usual: float | None) -> DiffusionParameters:
    """With a model's defaults in its gaps."""
    usual |= {"width": size[0], "height": size[1], "num_inference_steps": steps}
    return replace(given, **{key: value for key, value in usual.items() if getattr(given, key) is None})


def check_limits(
    parameters: DiffusionParameters,
    settings: Settings,
    multiple: int = 1,
    shortest: int = 1,
    longest: int = LONGEST_SIDE,
) -> None:
    """For parameters whose gaps are filled."""
    width = parameters.width or 0
    height = parameters.height or 0
    if width * height > settings.max_image_pixels:
        limit = f"the limit is {settings.max_image_pixels} (max_image_pixels)"
        raise refuse("width", f"{width}x{height} is {width * height} pixels, and {limit}: ask for a smaller size")
    least = max(multiple, shortest)
    for key, side in ("width", width), ("height", height):
        if side % multiple or not least <= side <= longest:
            near = min(max(round(side / multiple) * multiple, least), longest)
            rule = f"must be a multiple of {multiple} from {least} to {longest}"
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


def complete_request(
    context: StageContext,
    request: DiffusionRequest,
    size: tuple[int, int],
    steps: int = 1,
    keys: Collection[str] = (),
    multiple: int = 1,
) -> DiffusionParameters:
    """All the checks above, for a model that also takes `keys`. `size` and `steps` fill the request's gaps."""
    check_request(request, context.family.capabilities)
    check_keys(request.parameters, keys)
    parameters = filled(request.parameters, size, steps)
    check_limits(parameters, context.settings, multiple)
    return parameters


def read_pictures(files: list[Attachment], most: int, slimmest: int = 32) -> list[Image.Image]:
    if len(files) > most:
        raise RequestError("image", f"there are {len(files)} pictures, and this model takes {most} at most")
    pictures = []
    for file in files:
        picture = read_image(file)
        pictures.append(picture)
        if max(picture.size) > slimmest * min(picture.size):
            raise RequestError(file.field, f"one side may be {slimmest} times the other at most, not {picture.size}")
    return pictures


def shaped_like(picture: Image.Image, area: int, multiple: int = 32) -> tuple[int, int]:
    """The size with about this area that has the picture's proportions."""
    width = math.sqrt(area * picture.width / picture.height)
    return max(round(width / multiple), 1) * multiple, max(round(area / width / multiple), 1) * multiple
