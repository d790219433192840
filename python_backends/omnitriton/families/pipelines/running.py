"""Whole pipelines in the dit stage. Each request has a thread, which runs for one step whenever it is its turn."""

import copy
import io
import logging
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from omnitriton.engine.steps import Run
from omnitriton.errors import RequestError, SetupError
from omnitriton.families.arrays import to_array, to_tensor
from omnitriton.families.drawing.denoising import DenoisingWorker, step_cache, step_cache_config
from omnitriton.families.drawing.lane import PromptCache
from omnitriton.families.drawing.parts import Parts
from omnitriton.families.drawing.ranks import check_tokens
from omnitriton.families.pipelines.models import Models
from omnitriton.families.pipelines.planning import PASSED_ON, PYRAMID, Shapes, denoisers
from omnitriton.families.pipelines.variants import Variants, argument, defaults
from omnitriton.messages import Array, Denoising, Rendering
from omnitriton.parameters import DrawParameters

logger = logging.getLogger(__name__)

TOKEN_PIXELS = 256  # about as many as a row of a DiT stands for


class _Cancelled(BaseException):
    """Unwinds a pipeline's call."""


@dataclass(eq=False, kw_only=True)
class PipelineRun(Run):
    """Its thread and the engine's never run at the same time."""

    opening: Denoising
    thread: threading.Thread | None = None
    rendering: Rendering | None = None
    error: Exception | None = None
    cancelled: bool = False
    resumed: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    paused: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))


class _StepBar(tqdm):
    """Every pipeline moves its progress bar once a step, though some have no callback and some step two schedulers."""

    def __init__(self, run: PipelineRun, loops: int, iterable: Any = None, total: int | None = None) -> None:
        super().__init__(iterable, total=total, file=io.StringIO(), mininterval=0, miniters=1)
        self._run, run.steps = run, self.total * loops

    def update(self, n: float | None = 1) -> None:
        self._run.done += 1
        self._run.paused.release()
        self._run.resumed.acquire()
        if self._run.cancelled:
            raise _Cancelled


class PipelineWorker(DenoisingWorker[PipelineRun]):
    def __init__(self, parts: Parts, variants: Variants) -> None:
        super().__init__(parts)
        self._parts, self._variants, self._prompts = parts, variants, PromptCache[Any](2)
        self._models = models = Models(parts, parts.family.parts)
        self._loaded, self._shapes, self._ranks = models.loaded, Shapes(models.pipeline), models.lead()
        self.pipeline = pipeline = models.pipeline
        self._lora: tuple[str | None, float | None] | None = None  # as the models are set
        if self.settings.vae_use_tiling:
            pipeline.vae.enable_tiling()
        if self.caches_steps:
            depth = denoisers(pipeline)[0].config.get("num_layers", 16)
            try:
                step_cache().enable_cache(pipeline, cache_config=step_cache_config(depth))
            except ValueError as error:
                raise SetupError(f"cache_backend: cache-dit does not know {parts.family.pipeline}: {error}") from None
        elif self.device.graphs and self.settings.ranks == 1 and not self.settings.enable_cpu_offload:
            self.compile()

    def compile(self) -> None:
        """Once, for shapes of any size. A request that would need compiling again runs uncompiled instead."""
        for model in denoisers(self.pipeline):
            if model._repeated_blocks:
                model.compile_repeated_blocks(dynamic=True)
        shapes, kind = self._shapes, self._variants.kinds[0]
        given = shapes.complete(DrawParameters(num_inference_steps=2, num_frames=2 * shapes.stride + 1), kind)
        blank = [to_array(torch.zeros(given.height or 1, given.width or 1, 3, dtype=torch.uint8))]
        [run] = self.make_runs(Denoising(given, "A picture", references=blank if "image" in defaults(kind) else []))
        try:
            while not run.rendering:
                self.advance([run])
            torch.compiler.set_stance("eager_on_recompile")
        except Exception as error:
            logger.warning("the DiT could not be compiled, and runs as it is: %s", error)
            torch.compiler.set_stance("force_eager")
        self.device.release_unused()

    def counters(self) -> dict[str, int]:
        return super().counters() | {"prompt_cache_hits": self._prompts.hits, "ranks": self.settings.ranks}

    def make_runs(self, opening: Denoising) -> list[PipelineRun]:
        given = opening.parameters
        area = (given.width or 1) * (given.height or 1)
        check_tokens(area // self._shapes.multiple**2, self.settings)
        pixels = area * (given.num_frames or given.n)
        return [PipelineRun(pixels // TOKEN_PIXELS + 1, given.num_inference_steps or 1, None, opening=opening)]

    def advance(self, batch: list[PipelineRun]) -> None:
        [run] = batch
        self._set_lora(run.opening.parameters)
        if run.thread:
            run.resumed.release()
        else:
            run.thread = threading.Thread(target=self._work, args=(run,), name="pipeline", daemon=True)
            run.thread.start()
        run.paused.acquire()
        if isinstance(run.error, ValueError) and not run.done:  # as a pipeline refuses its arguments
            raise RequestError("sampling_parameters", str(run.error))
        if run.error:
            raise run.error

    def result(self, opening: Denoising, runs: list[PipelineRun]) -> Rendering | None:
        return runs[0].rendering

    def discard(self, run: PipelineRun) -> None:
        run.cancelled = True
        run.resumed.release()
        if run.thread:
            run.thread.join()
        run.error = None  # its traceback holds the step's tensors

    def _set_lora(self, given: DrawParameters) -> None:
        if self.settings.lora_files and self._lora != (given.lora, given.lora_scale):
            self._lora = given.lora, given.lora_scale
            self._ranks.call("set_lora", *self._lora)

    def _work(self, run: PipelineRun) -> None:
        try:
            self.device.activate()
            run.rendering = self._call(run)
        except _Cancelled:
            pass
        except Exception as error:
            run.error = error
        finally:
            run.paused.release()

    def _call(self, run: PipelineRun) -> Rendering:
        opening, given = run.opening, run.opening.parameters
        kind = self._variants.choose(image=opening.references, video=opening.source, mask=opening.mask)
        own = {name: copy.deepcopy(self._loaded[name]) for name in self._loaded.keys() & {"scheduler", "guider"}}
        if "guider" in own and given.guidance_scale is not None:
            own["guider"] = own["guider"].new(guidance_scale=given.guidance_scale, enabled=True)
        pipeline, loops = self._parts.pipeline(kind, **self._loaded | own), 1
        if chunk := defaults(kind).get("num_latent_frames_per_chunk"):  # Helios denoises one chunk after another
            loops = math.ceil((given.num_frames or 1) / ((chunk - 1) * pipeline.vae_scale_factor_temporal + 1))
        pipeline.progress_bar = lambda iterable=None, total=None: _StepBar(run, loops, iterable, total)
        pipeline.encode_prompt = self._remembering(pipeline.encode_prompt)
        self._models.serve(pipeline)
        torch.manual_seed(given.seed)  # for a prompt enhancer, which draws before the first step
        # Helios draws the noise for its input on the device, which a CPU generator cannot do.
        place = self.device.place if chunk and (opening.references or opening.source) else "cpu"
        generator = torch.Generator(place).manual_seed(given.seed)
        output = pipeline(prompt=opening.text, generator=generator, output_type="pt", **_arguments(kind, opening))
        pixels = output.frames[0][: given.num_frames] if self._variants.medium == "video" else output.images
        samples = to_array((pixels.float() * 255).round().byte().permute(0, 2, 3, 1))
        if (sound := getattr(output, "audio", None)) is None:
            return Rendering(given, samples)
        return Rendering(given, samples, to_array(sound[0].float()), pipeline.vocoder.config.output_sampling_rate)

    def _remembering(self, encode: Callable[..., Any]) -> Callable[..., Any]:
        def remember(*args: Any, **named: Any) -> Any:
            if any(isinstance(each, torch.Tensor | Image.Image) for each in (*args, *named.values())):
                return encode(*args, **named)
            return self._prompts.get(repr((args, named, self._lora)), lambda: encode(*args, **named))

        return remember


def _arguments(kind: Any, opening: Denoising) -> dict[str, Any]:
    given, usual, pictures = opening.parameters, defaults(kind), [*map(_picture, opening.references)]
    ours = {key: getattr(given, key) for key in (*PASSED_ON, "width", "height", "num_frames", "num_inference_steps")}
    ours |= {"num_images_per_prompt": given.n, "frame_rate": given.fps, "reference_images": pictures or None}
    ours |= dict(zip(("image", "last_image"), pictures, strict=False))
    if levels := len(usual.get(PYRAMID, ())):
        ours[PYRAMID] = [max(len(part), 1) for part in np.array_split(range(given.num_inference_steps or 1), levels)]
    if opening.source:
        ours["video"] = [Image.fromarray(frame) for frame in to_tensor(opening.source).numpy()]
    if opening.mask:
        mask = _picture(opening.mask).convert("RGB")
        ours[argument(kind, "mask") or ""] = [mask] * len(ours["video"]) if opening.source else mask
    return {key: value for key, value in ours.items() if key in usual and value is not None}


def _picture(array: Array) -> Image.Image:
    return Image.fromarray(to_tensor(array).numpy())
