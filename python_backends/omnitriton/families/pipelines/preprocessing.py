"""The general family's first stage. It learns a pipeline's sizes and limits from a copy with no weights."""

from functools import partial
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from PIL import Image, ImageOps

from omnitriton.families.pipelines import Pipelines
from omnitriton.families.pipelines.classes import PipelineClasses, argument, defaults
from omnitriton.media.image import read_mask
from omnitriton.media.video import read_frames, read_video
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Array, DiffusionRequest, DitRequest, Open, Reason
from omnitriton.protocol.parameters import DiffusionParameters
from omnitriton.stages.arrays import to_array
from omnitriton.stages.context import StageContext
from omnitriton.stages.diffusion import validation
from omnitriton.stages.diffusion.back_pressure import HeldJob, Window
from omnitriton.stages.diffusion.components import Components
from omnitriton.stages.diffusion.noise_schedule import shift_key
from omnitriton.stages.diffusion.serial_worker import SerialWorker
from omnitriton.stages.worker import Job, Port

Ending = tuple[Reason, tuple[int, int]]  # with the usage

# Where a pipeline has the same name.
PASSED_ON = ("guidance_scale", "guidance_scale_2", "true_cfg_scale", "negative_prompt", "strength")
PYRAMID = "pyramid_num_inference_steps_list"
DENOISERS = ("transformer", "transformer_2", "unet")
USUAL_FRAMES = 121
# Requests whose decoded files are in the dit stage, or on their way there. A video's frames can take gigabytes.
VIDEOS_AHEAD = 2
PICTURES_AHEAD = 16


def _first(owner: Any, *names: str) -> Any:
    return next(filter(None, (getattr(owner, name, None) for name in names)), None)


def denoisers(pipeline: Any) -> list[Any]:
    return [model for name in DENOISERS if (model := getattr(pipeline, name, None))]


class Shapes:
    """The sizes that a pipeline can make, and its defaults. It only reads configs, so any thread may call it."""

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        self._usual = defaults(type(pipeline))
        name = type(pipeline).__name__
        self._scale = _first(pipeline, "vae_scale_factor_spatial", "vae_spatial_compression_ratio", "vae_scale_factor")
        patch = np.ravel(denoisers(pipeline)[0].config.get("patch_size") or 1)[-1]
        packed = _first(pipeline, "video_processor", "image_processor").config.vae_scale_factor
        self.multiple = int(max(self._scale * patch, packed)) * 2 ** (len(self._usual.get(PYRAMID, "1")) - 1)
        mirrors = pipeline.vae.config.get("decoder_spatial_padding_mode") == "reflect"  # which one latent cannot be
        self.shortest = self._scale * (1 + mirrors)
        stride = _first(pipeline, "vae_scale_factor_temporal", "vae_temporal_compression_ratio") or 1
        self.stride = 1 if "num_latent_frames_per_chunk" in self._usual else stride  # whole chunks are cut to length
        self.fps = 16 if name.startswith("Wan") and not pipeline.config.get("expand_timesteps") else 24

    def size(self, like: Image.Image | None = None) -> tuple[int, int]:
        if target := getattr(self._pipeline, "target_size", None):  # HunyuanVideo-1.5 has a list of sizes
            width, height = like.size if like else self._pipeline.default_aspect_ratio
            return self._pipeline.video_processor.calculate_default_height_width(height, width, target)[::-1]
        side = _first(self._pipeline, "default_sample_size") or denoisers(self._pipeline)[0].config.get("sample_size")
        width, height = (self._usual.get(key) or (side or 128) * self._scale for key in ("width", "height"))
        return validation.shaped_like(like, width * height, self.multiple) if like else (width, height)

    def complete(self, given: DiffusionParameters, kind: Any, like: Image.Image | None = None) -> DiffusionParameters:
        usual = defaults(kind)
        given = validation.filled(
            given, self.size(like), usual.get("num_inference_steps") or sum(usual.get(PYRAMID, [50]))
        )
        if "num_frames" not in usual:
            return given
        if given.seconds and given.num_frames:
            raise validation.refuse("seconds", "give either seconds or num_frames")
        fps = given.fps or self.fps
        timed = given.seconds and round(given.seconds * fps / self.stride) * self.stride + 1
        frames = int(given.num_frames or timed or usual["num_frames"] or USUAL_FRAMES)
        fewer = self.whole_frames(frames)
        if fewer != frames:
            rule = f"must be 1 more than a multiple of {self.stride}, such as {fewer} or {fewer + self.stride}"
            raise validation.refuse("num_frames", f"{rule}, not {frames}")
        return replace(given, num_frames=frames, fps=fps)

    def whole_frames(self, most: int) -> int:
        return (most - 1) // self.stride * self.stride + 1


class PipelinePreprocessor(SerialWorker):
    """Owns a weightless pipeline, against which it checks and completes requests on the stage's side thread."""

    takes = DiffusionRequest

    def __init__(self, context: StageContext[Pipelines]) -> None:
        components = Components.open(context)
        pipeline_classes: PipelineClasses = context.family.pipeline_classes
        super().__init__(context, components.device)
        heavy = [name for name in components.classes if issubclass(components.kind(name), torch.nn.Module)]
        light = {name: components.load(name) for name in components.classes.keys() - heavy}
        self._pipeline = components.pipeline(**{name: components.empty_model(name) for name in heavy}, **light)
        self._pipeline_classes = pipeline_classes
        self._shapes = Shapes(self._pipeline)
        self._videos = Window(VIDEOS_AHEAD)
        self._pictures = Window(PICTURES_AHEAD)

    def open(self, port: Port, opening: Open) -> Job:
        if not isinstance(opening, DiffusionRequest) or not (opening.video or opening.images):
            return super().open(port, opening)
        validation.check_request(opening, self.capabilities)  # before it waits
        window = self._videos if opening.video else self._pictures
        return HeldJob(window, port, lambda job: self.submit(port, opening, partial(self._send_held, job)))

    def counters(self) -> dict[str, int]:
        return {"waiting": self._videos.waiting + self._pictures.waiting}

    def work(self, port: Port, opening: DiffusionRequest) -> None:
        request, ending = self._prepare(opening)
        port.forward(request)
        port.finish(*ending)

    def _send_held(self, job: HeldJob, port: Port, opening: DiffusionRequest) -> None:
        request, ending = self._prepare(opening)
        job.finish = partial(port.finish, *ending)
        port.forward(request)

    def _prepare(self, opening: DiffusionRequest) -> tuple[DitRequest, Ending]:
        kind = self._pipeline_classes.choose(image=opening.images, video=opening.video, mask=opening.mask)
        usual = defaults(kind)
        given = opening.parameters
        self._check_keys(given, usual)
        pictures = validation.read_pictures(opening.images, self._most_pictures(kind))
        like = pictures[0] if pictures and argument(kind, "image") == "image" else None
        if opening.video and not given.width:
            like = Image.fromarray(read_video(opening.video).frames[0])
        given = self._shapes.complete(given, kind, like)
        validation.check_limits(given, self.settings, self._shapes.multiple, self._shapes.shortest)
        if "last_image" in usual:
            self._check_last_frame(len(pictures), given)
        assert given.width and given.height
        size = (given.width, given.height)
        source = None
        if opening.video and argument(kind, "mask"):  # the video is inpainted, frame for frame
            frames = read_frames(opening.video, given.num_frames or 1, size)
            given = replace(given, num_frames=self._shapes.whole_frames(len(frames)))
            source = _array(frames[: given.num_frames])
        elif opening.video:  # it is continued
            source = _array(read_frames(opening.video, self.settings.max_video_frames, size))
        mask = _array(ImageOps.fit(read_mask(opening.mask), size)) if opening.mask else None
        pictures = [ImageOps.fit(each, size) if opening.medium == "image" else _bounded(each) for each in pictures]
        request = DitRequest(given, opening.text, references=[*map(_array, pictures)], source=source, mask=mask)
        return request, self._ending(opening.text, usual)

    def _most_pictures(self, kind: Any) -> int:
        if argument(kind, "image") == "reference_images":
            return validation.MOST_PICTURES
        # Wan's pipeline has the argument for a last frame even with weights that would ignore it, or fail on it.
        dit = denoisers(self._pipeline)[0].config
        ignores_last_image = self._pipeline.config.get("expand_timesteps") or (
            dit.get("image_dim") and not dit.get("pos_embed_seq_len")
        )
        return 1 + ("last_image" in defaults(kind) and not ignores_last_image)

    def _check_last_frame(self, pictures: int, given: DiffusionParameters) -> None:
        if pictures == 1 and denoisers(self._pipeline)[0].config.get("pos_embed_seq_len"):
            raise RequestError("image", "this model goes from a first frame to a last one: send two pictures")
        if pictures == 2 and given.num_frames == 1:
            raise validation.refuse("num_frames", "a first frame and a last one need more than 1")

    def _denoising_keys(self, usual: dict[str, Any]) -> list[str]:
        pipeline = self._pipeline
        experts = len(denoisers(pipeline)) == 2 and pipeline.config.get("boundary_ratio") is not None
        taken = {key: key in usual for key in PASSED_ON}
        taken["guidance_scale"] |= hasattr(pipeline, "guider")
        taken["guidance_scale_2"] &= experts
        taken["boundary_ratio"] = experts
        taken["flow_shift"] = hasattr(pipeline, "scheduler") and bool(shift_key(pipeline.scheduler))
        return [key for key in taken if taken[key]]

    def _check_keys(self, given: DiffusionParameters, usual: dict[str, Any]) -> None:
        taken = self._denoising_keys(usual)
        validation.check_keys(
            given, taken + (["num_frames", "seconds", "fps", "lossless"] if "num_frames" in usual else ["n"])
        )
        if given.width and "width" not in usual and "num_frames" in usual:
            raise validation.refuse("width", "this model takes its size from the picture")
        first_scale = usual.get("guidance_scale") if given.guidance_scale is None else given.guidance_scale
        if (given.guidance_scale_2 or 0) > 1 >= (first_scale or 0):  # the pipeline would guide neither
            raise validation.refuse("guidance_scale_2", "needs a guidance_scale above 1")

    def _ending(self, text: str, usual: dict[str, Any]) -> Ending:
        """A pipeline cuts a prompt that is too long for it."""
        tokenizer = self._pipeline.tokenizer
        longest = usual.get("max_sequence_length") or _first(self._pipeline, "tokenizer_max_length")
        tokens = len(tokenizer(text, verbose=False).input_ids)
        return "length" if tokens > (longest or tokenizer.model_max_length) else "stop", (tokens, 0)


def _bounded(picture: Image.Image) -> Image.Image:
    """A video's pipeline fits the picture to the frame itself, and has no use for all of a large photo."""
    picture.thumbnail((2048, 2048), Image.Resampling.LANCZOS)
    return picture


def _array(pixels: Image.Image | np.ndarray) -> Array:
    return to_array(torch.from_numpy(np.array(pixels)))
