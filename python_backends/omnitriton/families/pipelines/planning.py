"""The general family's first stage. It learns a pipeline's sizes and limits from a copy with no weights."""

from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from PIL import Image, ImageOps

from omnitriton import media
from omnitriton.families.arrays import to_array
from omnitriton.families.drawing import checks
from omnitriton.families.drawing.lane import LaneWorker
from omnitriton.families.drawing.parts import Parts
from omnitriton.families.pipelines.variants import Variants, argument, defaults
from omnitriton.messages import Array, Denoising, Drawing
from omnitriton.parameters import DrawParameters
from omnitriton.worker import Port

PASSED_ON = ("guidance_scale", "true_cfg_scale", "negative_prompt", "strength")  # where a pipeline has the same name
PYRAMID = "pyramid_num_inference_steps_list"
DENOISERS = ("transformer", "transformer_2", "unet")
USUAL_FRAMES = 121


def _first(owner: Any, *names: str) -> Any:
    return next(filter(None, (getattr(owner, name, None) for name in names)), None)


def denoisers(pipeline: Any) -> list[Any]:
    return [model for name in DENOISERS if (model := getattr(pipeline, name, None))]


class Shapes:
    """What sizes a pipeline can make, and what it makes when it is told nothing."""

    def __init__(self, pipeline: Any) -> None:
        self._pipeline, self._usual, name = pipeline, defaults(type(pipeline)), type(pipeline).__name__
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
        return checks.shaped_like(like, width * height, self.multiple) if like else (width, height)

    def complete(self, given: DrawParameters, kind: Any, like: Image.Image | None = None) -> DrawParameters:
        usual = defaults(kind)
        given = checks.filled(given, self.size(like), usual.get("num_inference_steps") or sum(usual.get(PYRAMID, [50])))
        if "num_frames" not in usual:
            return given
        if given.seconds and given.num_frames:
            raise checks.refuse("seconds", "give either seconds or num_frames")
        fps = given.fps or self.fps
        timed = given.seconds and round(given.seconds * fps / self.stride) * self.stride + 1
        frames = int(given.num_frames or timed or usual["num_frames"] or USUAL_FRAMES)
        if (fewer := self.whole_frames(frames)) != frames:
            rule = f"must be 1 more than a multiple of {self.stride}, such as {fewer} or {fewer + self.stride}"
            raise checks.refuse("num_frames", f"{rule}, not {frames}")
        return replace(given, num_frames=frames, fps=fps)

    def whole_frames(self, most: int) -> int:
        return (most - 1) // self.stride * self.stride + 1


class Planner(LaneWorker):
    takes = Drawing

    def __init__(self, parts: Parts, variants: Variants) -> None:
        super().__init__(parts)
        heavy = [name for name in parts.family.parts if issubclass(parts.kind(name), torch.nn.Module)]
        light = {name: parts.load(name) for name in parts.family.parts.keys() - heavy}
        self._pipeline = parts.pipeline(**{name: parts.outline(name) for name in heavy}, **light)
        self._variants, self._shapes = variants, Shapes(self._pipeline)

    def work(self, port: Port, opening: Drawing) -> None:
        kind = self._variants.choose(image=opening.images, video=opening.video, mask=opening.mask)
        usual, given = defaults(kind), opening.parameters
        self._check_keys(given, usual)
        pictures = checks.read_pictures(opening.images, self._most_pictures(kind))
        like = pictures[0] if pictures and argument(kind, "image") == "image" else None
        if opening.video and not given.width:
            like = Image.fromarray(media.read_video(opening.video).frames[0])
        given = self._shapes.complete(given, kind, like)
        checks.check_limits(given, self.settings, self._shapes.multiple, self._shapes.shortest)
        assert given.width and given.height
        size, source = (given.width, given.height), None
        if opening.video and argument(kind, "mask"):  # the video is redrawn, frame for frame
            frames = media.read_frames(opening.video, given.num_frames or 1, size)
            given = replace(given, num_frames=self._shapes.whole_frames(len(frames)))
            source = _array(frames[: given.num_frames])
        elif opening.video:  # it is continued
            source = _array(media.read_frames(opening.video, self.settings.max_video_frames, size))
        mask = _array(ImageOps.fit(media.read_mask(opening.mask), size)) if opening.mask else None
        pictures = [ImageOps.fit(each, size) if opening.medium == "image" else _bounded(each) for each in pictures]
        port.forward(Denoising(given, opening.text, references=[*map(_array, pictures)], source=source, mask=mask))
        self._finish(port, opening.text, usual)

    def _most_pictures(self, kind: Any) -> int:
        if argument(kind, "image") == "reference_images":
            return checks.MOST_PICTURES
        # Wan's pipeline has the argument for a last frame even with weights that would ignore it, or fail on it.
        dit = denoisers(self._pipeline)[0].config
        unable = self._pipeline.config.get("expand_timesteps") or (
            dit.get("image_dim") and not dit.get("pos_embed_seq_len")
        )
        return 1 + ("last_image" in defaults(kind) and not unable)

    def _check_keys(self, given: DrawParameters, usual: dict[str, Any]) -> None:
        taken = [key for key in PASSED_ON if key in usual] + ["guidance_scale"] * hasattr(self._pipeline, "guider")
        checks.check_keys(
            given, taken + (["num_frames", "seconds", "fps", "lossless"] if "num_frames" in usual else ["n"])
        )
        if given.width and "width" not in usual and "num_frames" in usual:
            raise checks.refuse("width", "this model takes its size from the picture")

    def _finish(self, port: Port, text: str, usual: dict[str, Any]) -> None:
        """A pipeline cuts a prompt that is too long for it."""
        tokenizer = self._pipeline.tokenizer
        longest = usual.get("max_sequence_length") or _first(self._pipeline, "tokenizer_max_length")
        tokens = len(tokenizer(text, verbose=False).input_ids)
        port.finish("length" if tokens > (longest or tokenizer.model_max_length) else "stop", (tokens, 0))


def _bounded(picture: Image.Image) -> Image.Image:
    """A video's pipeline fits the picture to the frame itself, and has no use for all of a large photo."""
    picture.thumbnail((2048, 2048), Image.Resampling.LANCZOS)
    return picture


def _array(pixels: Image.Image | np.ndarray) -> Array:
    return to_array(torch.from_numpy(np.array(pixels)))
