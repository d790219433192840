"""Requests for each pipeline, and what diffusers itself makes of them."""

import io
import time
from functools import cache
from typing import NamedTuple

import av
import diffusers
import numpy as np
import torch
from PIL import Image

from omnitriton.backends.fronts import parsing
from omnitriton.families import registry
from omnitriton.media.writers import mp4
from omnitriton.protocol.messages import DitRequest, Files
from omnitriton.protocol.settings import Settings
from omnitriton.protocol.topology import FRONT, IMAGE_CHAIN
from tests.support.chains import inputs
from tests.support.files import wav
from tools.local_chain import LocalChain

PROMPT = 'a red fox and the sign "open" in the snow'
OTHER = 'one old boat, named "sea owl"'
SMALL = {"width": 64, "height": 32, "num_inference_steps": 3, "seed": 5}
CLIP = SMALL | {"num_frames": 9}
SQUARE = CLIP | {"height": 64}
GUIDED = {"negative_prompt": "fog", "true_cfg_scale": 4.0}


def photo(width=64, height=32, seed=0):
    blobs = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(blobs).resize((width, height), Image.Resampling.BICUBIC)


def ramps(width, height, pace):
    y, x = np.indices((height, width))
    return Image.fromarray(np.stack([x * pace * 5, y * 7 + pace * 40, x * y // pace], -1).astype(np.uint8))


def left_half(width=64, height=32):
    return Image.fromarray(np.repeat([np.arange(width) < width // 2], height, 0)).convert("RGB")


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pixels(pngs):
    return np.stack([Image.open(io.BytesIO(png), formats=["PNG"]) for png in pngs])


def frames(mp4):
    with av.open(io.BytesIO(mp4)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def gap(ours, theirs):
    """In grey levels."""
    assert ours.shape == theirs.shape
    return np.abs(ours.astype(float) - theirs).max()


class Case(NamedTuple):
    parameters: dict
    images: tuple = ()
    mask: Image.Image | None = None
    video: tuple = ()
    kind: str | None = None  # diffusers' class for it, if that is not the checkpoint's
    voices: tuple = ()

    @property
    def films(self):
        return "num_frames" in self.parameters

    def given(self, **parameters):
        return self._replace(parameters=self.parameters | parameters)

    def files(self):

        found = {"image": [saved(each) for each in self.images], "mask": self.mask and saved(self.mask)}
        found |= {"audio": [*map(wav, self.voices)]} if self.voices else {}
        return found | ({"video": mp4(np.stack(self.video), 16, lossless=True)} if self.video else {})

    def served(self, client, text=PROMPT):
        """The pictures or frames, and the progress on the way."""
        ask = client.film if self.films else client.draw
        chunks = list(ask(text, **self.files(), **self.parameters | ({"lossless": True} if self.films else {})))
        made = frames(chunks[-1].video) if self.films else pixels(chunks[-1].images)
        return made, [chunk.progress for chunk in chunks if chunk.progress]

    def opening(self, text=PROMPT):
        request = inputs(self.parameters | ({"lossless": True} if self.films else {}), text_input=text)
        request._tensors |= {
            name: each if name in ("image", "audio") else [each] for name, each in self.files().items() if each
        }
        return parsing.diffusion(request, "video" if self.films else "image")

    def expected(self, folder, text=PROMPT):
        made = self.output(folder, text)[0]
        return np.round((made[0] if self.films else made) * 255)

    def output(self, folder, text=PROMPT):
        pipeline = stock(folder, self.kind)
        given = dict(self.parameters)
        name = type(pipeline).__name__
        given["generator"] = torch.Generator().manual_seed(given.pop("seed"))
        if "n" in given:
            given["num_images_per_prompt"] = given.pop("n")
        if adapter := given.pop("lora", None):
            pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
            pipeline.transformer.load_lora_adapter(folder, weight_name=f"{adapter}.safetensors", adapter_name=adapter)
            pipeline.transformer.set_adapters(adapter, given.pop("lora_scale", 1.0))
        if given.keys() & {"flow_shift", "boundary_ratio"}:
            pipeline = _reconfigured(pipeline, given.pop("flow_shift", None), given.pop("boundary_ratio", None))
        if name.startswith("QwenImage"):  # as in every example on the makers' model cards
            given = {"true_cfg_scale": 4.0, "negative_prompt": " "} | given
        if "top_k" in given:
            pipeline.vision_language_encoder.generation_config.top_k = given.pop("top_k")
        if name == "HeliosPyramidPipeline":
            given["pyramid_num_inference_steps_list"] = [given.pop("num_inference_steps") // 3] * 3
        if "StableDiffusionImg2Img" in name:  # it takes the picture's size
            del given["width"], given["height"]
        if self.images:
            several = any(word in name for word in ("Plus", "Glm", "VACE"))
            given["reference_images" if "VACE" in name else "image"] = list(self.images) if several else self.images[0]
        if name == "WanImageToVideoPipeline" and len(self.images) == 2:
            given["last_image"] = self.images[1]
        if self.video:
            given |= {"video": list(self.video), "mask": [self.mask] * len(self.video)}
        elif self.mask:
            given["mask_image"] = self.mask
        return pipeline(prompt=text, output_type="np", return_dict=False, **given)


@cache
def stock(folder, kind=None):
    pipeline = getattr(diffusers, kind or "DiffusionPipeline").from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    if writer := getattr(pipeline, "vision_language_encoder", None):
        _bridge_releases(writer)
    return pipeline


def _reconfigured(pipeline, shift, boundary):
    """diffusers takes these two when a pipeline is made, and not when it is called."""
    scheduler = pipeline.scheduler
    if shift:
        key = "flow_shift" if isinstance(scheduler, diffusers.UniPCMultistepScheduler) else "shift"
        scheduler = type(scheduler).from_config(scheduler.config, use_dynamic_shifting=False, **{key: shift})
    more = {} if boundary is None else {"boundary_ratio": boundary}
    made = type(pipeline)(**pipeline.components | {"scheduler": scheduler}, **more)
    made.set_progress_bar_config(disable=True)
    return made


def _bridge_releases(writer):
    """diffusers 0.43 joins GLM-Image's picture features as rows, and later transformers gives each as a grid."""
    plain = writer.get_image_features

    def stackable(*positional, **named):
        output = plain(*positional, **named)
        if positional and output.pooler_output[0].ndim == 3:
            output.pooler_output = [each[None] for each in output.pooler_output]
        return output

    writer.get_image_features = stackable


GREEDY = SMALL | {"top_k": 1, "height": 64, "width": 96}
WHOLE = {"num_inference_steps": 2, "seed": 5, "strength": 1.0}  # diffusers' masked edit has no other size
CASES = {
    "qwen_image": [
        Case(SMALL | GUIDED | {"n": 2, "num_inference_steps": 18}),
        Case(SMALL | {"true_cfg_scale": 1}),
        Case(SMALL | GUIDED | {"strength": 0.7}, (photo(),), kind="QwenImageImg2ImgPipeline"),
        Case(SMALL | {"num_inference_steps": 5}, (photo(),), left_half(), kind="QwenImageInpaintPipeline"),
    ],
    "qwen_edit": [
        Case(SMALL | GUIDED, (photo(),)),
        Case(WHOLE, (photo(),), left_half(), kind="QwenImageEditInpaintPipeline"),
    ],
    "qwen_edit_plus": [Case(SMALL | GUIDED, (photo(), photo(48, 80, 1)))],
    "glm_image": [Case(GREEDY | {"n": 2}), Case(GREEDY | {"guidance_scale": 3}, (photo(96, 64), photo(96, 64, 1)))],
    "ernie_image": [Case(SMALL | {"n": 2, "negative_prompt": "fog", "guidance_scale": 3})],
    "wan21": [Case(CLIP | {"negative_prompt": "fog"})],
    "wan21_i2v": [Case(CLIP, (photo(),))],
    "wan21_flf": [Case(CLIP, (photo(), photo(seed=1)))],
    "wan22": [Case(CLIP)],
    "wan22_ti2v": [Case(CLIP), Case(CLIP, (photo(),), kind="WanImageToVideoPipeline")],
    "vace": [Case(CLIP), Case(CLIP, (photo(32, 48),), left_half(), tuple(photo(seed=at) for at in range(9)))],
    "ltx2": [Case(SQUARE), Case(SQUARE, (photo(),), kind="LTX2ImageToVideoPipeline")],
    "ltx23": [Case(SQUARE)],
    "helios": [
        Case(CLIP | {"num_frames": 65, "height": 64}),
        Case(CLIP | {"num_frames": 33, "height": 64}, (photo(),)),
    ],
    "helios_pyramid": [Case(CLIP | {"num_frames": 33, "height": 64, "num_inference_steps": 6})],
    "hunyuan_video15": [Case(CLIP)],
    "stable_diffusion": [
        Case(SMALL | {"n": 2}),
        Case(SMALL | {"strength": 0.7}, (photo(),), kind="StableDiffusionImg2ImgPipeline"),
        Case(SMALL, (photo(),), left_half(), kind="StableDiffusionInpaintPipeline"),
    ],
}


class LocalStages:
    """The three stages in the test's own process."""

    def __init__(self, folder, **settings):
        chosen = Settings(model="", image_model=str(folder), device="cpu", **settings)
        self.chain = LocalChain({stage: registry.build_worker(stage, chosen) for stage in IMAGE_CHAIN.stages})
        self.dit = self.chain.workers["dit"]

    def start(self, case, text=PROMPT):
        return self.chain.start(case.opening(text), "ar")[1]

    def start_together(self, *asks):
        """Each ask is a case and its text. The dit takes no step until it has them all."""
        traces = [self.start(*ask) for ask in asks]
        while not all(trace.ended or trace.bodies(DitRequest, "dit") for trace in traces):
            time.sleep(0 if self.chain.loops["ar"].turn() else 0.01)
        return traces

    def finish(self, trace):
        while not trace.ended:
            time.sleep(0 if self.chain.turn() else 0.01)
        assert trace.bodies(Files, FRONT), trace.sent[-1]
        [made] = trace.bodies(Files, FRONT)
        return frames(made.files[0]) if made.medium == "video" else pixels(made.files)

    def draw(self, case, text=PROMPT):
        return self.finish(self.start(case, text))
