"""Whole pipelines in the dit stage. Each request has a thread, which runs for one step whenever it is its turn.

In a step that requests share, each thread stops at its calls of the denoiser, and those are made as one.
"""

import copy
import io
import logging
import math
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_leaves
from tqdm import tqdm

from omnitriton.engine.diffusion_scheduler import DenoisingRun
from omnitriton.families.pipelines import Pipelines
from omnitriton.families.pipelines.batching import BATCHED, DenoiserCall, answer_together
from omnitriton.families.pipelines.classes import PipelineClasses, argument, defaults
from omnitriton.families.pipelines.models import Models
from omnitriton.families.pipelines.preprocessing import PASSED_ON, PYRAMID, Shapes, denoisers
from omnitriton.protocol.errors import RequestError, SetupError
from omnitriton.protocol.messages import Array, DitRequest, VaeRequest
from omnitriton.protocol.parameters import DiffusionParameters
from omnitriton.stages.arrays import to_array, to_tensor
from omnitriton.stages.cache import ContentCache
from omnitriton.stages.context import StageContext
from omnitriton.stages.diffusion.components import Components
from omnitriton.stages.diffusion.denoising import DenoisingWorker, cache_dit, step_cache_config
from omnitriton.stages.diffusion.noise_schedule import scheduler_for
from omnitriton.stages.diffusion.output import finite
from omnitriton.stages.diffusion.parallel import check_tokens
from omnitriton.stages.diffusion.vae import tiled_if_needed

logger = logging.getLogger(__name__)

TOKEN_PIXELS = 256  # about as many as a row of a DiT stands for
PLAIN_VALUES = (str, int, float, type(None), torch.device, torch.dtype)  # whose `repr` says all about them


class _Cancelled(BaseException):
    """Unwinds a pipeline's call."""


@dataclass(eq=False, kw_only=True)
class PipelineRun(DenoisingRun):
    """Its thread and the engine's never run at the same time."""

    opening: DitRequest
    thread: threading.Thread | None = None
    vae_request: VaeRequest | None = None
    error: Exception | None = None
    cancelled: bool = False
    call: DenoiserCall | None = None  # at which its thread has stopped
    resumed: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    paused: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))

    def pause(self) -> None:
        """On its own thread, until its next turn."""
        self.paused.release()
        self.resumed.acquire()
        if self.cancelled:
            raise _Cancelled


class _StepBar(tqdm):
    """Every pipeline moves its progress bar once a step, though some have no callback and some step two schedulers."""

    def __init__(self, run: PipelineRun, loops: int, iterable: Any = None, total: int | None = None) -> None:
        super().__init__(iterable, total=total, file=io.StringIO(), mininterval=0, miniters=1)
        self._run = run
        run.steps = self.total * loops

    def update(self, n: float | None = 1) -> None:
        self._run.done += 1
        self._run.pause()


class PipelineWorker(DenoisingWorker[PipelineRun]):
    """Owns the pipeline's models, the other ranks and the cache of prompt embeddings.

    The engine thread runs it, but for `_work`: that is on a run's own thread, while the engine thread waits.
    """

    def __init__(self, context: StageContext[Pipelines]) -> None:
        components = Components.open(context)
        pipeline_classes: PipelineClasses = context.family.pipeline_classes
        super().__init__(components.settings, components.device)
        self._components = components
        self._pipeline_classes = pipeline_classes
        self._prompts = ContentCache[Any](2)
        allowance = context.plan.allowance("dit")
        models = Models(components, components.classes)
        self._models = models
        self._loaded = models.loaded
        self._shapes = Shapes(models.pipeline)
        self._ranks = models.start_other_ranks()
        self.pipeline = models.pipeline
        self._lora: tuple[str | None, float | None] | None = None  # as the models are set
        self._sharing: PipelineRun | None = None  # the run whose thread is running, if its step is shared
        self._batched_calls = 0
        known = all(type(model).__name__ in BATCHED for model in denoisers(self.pipeline))
        self._batches = known and self.settings.ranks == 1 and not self.caches_steps
        for model in denoisers(self.pipeline) if self._batches else ():
            padded = BATCHED[type(model).__name__]
            model.forward = wraps(model.forward)(partial(self._denoise, model.forward, padded))
        vae = self.pipeline.vae
        if hasattr(vae, "use_tiling"):
            vae.use_tiling = self.settings.vae_use_tiling
            vae.decode = partial(tiled_if_needed, vae, vae.decode, self.device, allowance)
        if self.caches_steps:
            depth = denoisers(self.pipeline)[0].config.get("num_layers", 16)
            try:
                cache_dit.enable_cache(self.pipeline, cache_config=step_cache_config(depth))
            except ValueError as error:
                raise SetupError(
                    f"cache_backend: cache-dit does not know {components.pipeline_class}: {error}"
                ) from None
        elif self.device.graphs and self.settings.ranks == 1 and not self.settings.enable_cpu_offload:
            if models.fused:
                self._warm_up(side=8 * self._shapes.multiple)
            else:
                self.compile()

    def compile(self) -> None:
        """Once, for shapes of any size. A request that would need compiling again runs uncompiled instead."""
        for model in denoisers(self.pipeline):
            if model._repeated_blocks:
                model.compile_repeated_blocks(dynamic=True)
        try:
            for requests in (1, 2)[: 1 + self._batches]:  # a batch of one is compiled apart
                self._warm_up(requests=requests)
            torch.compiler.set_stance("eager_on_recompile")
        except Exception as error:
            logger.warning("the DiT could not be compiled, and runs as it is: %s", error)
            torch.compiler.set_stance("force_eager")

    def _warm_up(self, side: int | None = None, requests: int = 1) -> None:
        shapes = self._shapes
        kind = self._pipeline_classes.kinds[0]
        brief = DiffusionParameters(width=side, height=side, num_inference_steps=2, num_frames=2 * shapes.stride + 1)
        given = shapes.complete(brief, kind)
        blank = [to_array(torch.zeros(given.height or 1, given.width or 1, 3, dtype=torch.uint8))]
        opening = DitRequest(given, "A picture", references=blank if "image" in defaults(kind) else [])
        runs = [run for _ in range(requests) for run in self.make_runs(opening)]
        try:
            while unfinished := [run for run in runs if not _outcome(run)]:
                self.advance(unfinished)
        finally:
            self.device.release_unused()

    def counters(self) -> dict[str, int]:
        own = {"prompt_cache_hits": self._prompts.hits, "batched_calls": self._batched_calls}
        return super().counters() | own | {"ranks": self.settings.ranks}

    def make_runs(self, opening: DitRequest) -> list[PipelineRun]:
        given = opening.parameters
        area = (given.width or 1) * (given.height or 1)
        check_tokens(area // self._shapes.multiple**2, self.settings)
        pixels = area * (given.num_frames or given.n)
        key = (given.width, given.height, given.num_frames, given.lora, given.lora_scale) if self._batches else None
        return [PipelineRun(pixels // TOKEN_PIXELS + 1, given.num_inference_steps or 1, key, opening=opening)]

    def advance(self, batch: list[PipelineRun]) -> None:
        self._set_lora(batch[0].opening.parameters)
        while batch:
            for run in batch:
                self._resume(run, shared=len(batch) > 1)
            batch = [run for run in batch if run.call]
            with torch.no_grad():
                self._batched_calls += answer_together([run.call for run in batch if run.call])

    def _denoise(self, forward: Callable[..., Any], padded: tuple[str, ...], *args: Any, **named: Any) -> Any:
        """On a run's thread. If no batch answers it, or one fails, it makes its own call."""
        call = DenoiserCall(forward, padded, args, named)
        if run := self._sharing:
            run.call = call
            run.pause()
            run.call = None
        return forward(*args, **named) if call.result is None else call.result

    def _resume(self, run: PipelineRun, shared: bool) -> None:
        """Until its next pause, or its end."""
        self._sharing = run if shared else None
        if run.error or run.vae_request:
            return
        if run.thread:
            run.resumed.release()
        else:
            run.thread = threading.Thread(target=self._work, args=(run,), name="pipeline", daemon=True)
            run.thread.start()
        run.paused.acquire()

    def result(self, opening: DitRequest, runs: list[PipelineRun]) -> VaeRequest | None:
        [run] = runs
        if _outcome(run) and (opening.source or opening.references):
            self.jobs[run].port.acknowledge()  # so that the first stage decodes another request's files
        return run.vae_request

    def discard(self, run: PipelineRun) -> None:
        run.cancelled = True
        run.resumed.release()
        if run.thread:
            run.thread.join()
        run.error = None  # its traceback holds the step's tensors
        run.call = None

    def _set_lora(self, given: DiffusionParameters) -> None:
        if self.settings.lora_files and self._lora != (given.lora, given.lora_scale):
            self._lora = given.lora, given.lora_scale
            self._ranks.call("set_lora", *self._lora)

    def _work(self, run: PipelineRun) -> None:
        try:
            self.device.activate()
            run.vae_request = self._call(run)
        except _Cancelled:
            pass
        except Exception as error:
            run.error = error
        finally:
            run.paused.release()

    def _call(self, run: PipelineRun) -> VaeRequest:
        opening = run.opening
        given = opening.parameters
        kind = self._pipeline_classes.choose(image=opening.references, video=opening.source, mask=opening.mask)
        pipeline = self._own_pipeline(kind, given)
        loops = 1
        chunk = defaults(kind).get("num_latent_frames_per_chunk")
        if chunk:  # Helios denoises one chunk after another
            loops = math.ceil((given.num_frames or 1) / ((chunk - 1) * pipeline.vae_scale_factor_temporal + 1))
        pipeline.progress_bar = lambda iterable=None, total=None: _StepBar(run, loops, iterable, total)
        pipeline.encode_prompt = self._cached(pipeline.encode_prompt)
        self._models.bind_thread(pipeline)
        torch.manual_seed(given.seed)  # for a prompt enhancer, which samples before the first step
        # Helios samples the noise for its input on the device, which a CPU generator cannot do.
        place = self.device.place if chunk and (opening.references or opening.source) else "cpu"
        generator = torch.Generator(place).manual_seed(given.seed)
        output = pipeline(prompt=opening.text, generator=generator, output_type="pt", **_arguments(kind, opening))
        medium = self._pipeline_classes.medium
        pixels = output.frames[0][: given.num_frames] if medium == "video" else output.images
        samples = to_array((finite(pixels, medium).float() * 255).round().byte().permute(0, 2, 3, 1))
        sound = getattr(output, "audio", None)
        if sound is None:
            return VaeRequest(given, samples)
        rate = pipeline.vocoder.config.output_sampling_rate
        return VaeRequest(given, samples, to_array(finite(sound[0], "sound").float()), rate)

    def _own_pipeline(self, kind: Any, given: DiffusionParameters) -> Any:
        """It shares the models with the other requests' pipelines, and nothing that a request changes."""
        parts = dict(self._loaded)
        if "scheduler" in parts:
            parts["scheduler"] = scheduler_for(parts["scheduler"], given)
        if "guider" in parts:
            parts["guider"] = copy.deepcopy(parts["guider"])
            if given.guidance_scale is not None:
                parts["guider"] = parts["guider"].new(guidance_scale=given.guidance_scale, enabled=True)
        pipeline = self._components.pipeline(kind, **parts)
        if given.boundary_ratio is not None:
            pipeline.register_to_config(boundary_ratio=given.boundary_ratio)
        return pipeline

    def _cached(self, encode: Callable[..., Any]) -> Callable[..., Any]:
        def cached_encode(*args: Any, **named: Any) -> Any:
            if not all(isinstance(each, PLAIN_VALUES) for each in tree_leaves((args, named))):
                return encode(*args, **named)
            return self._prompts.get_or_make(repr((args, named, self._lora)), lambda: encode(*args, **named))

        return cached_encode


def _outcome(run: PipelineRun) -> VaeRequest | None:
    if run.error and not run.done and _is_refusal(run.error):
        raise RequestError("sampling_parameters", str(run.error))
    if run.error:
        raise run.error
    return run.vae_request


def _is_refusal(error: Exception) -> bool:
    """A pipeline refuses its arguments with a `ValueError`. One from its models, or from our code, is a fault."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return isinstance(error, ValueError) and frame.f_globals["__name__"].startswith("diffusers.pipelines.")


def _arguments(kind: Any, opening: DitRequest) -> dict[str, Any]:
    given = opening.parameters
    usual = defaults(kind)
    pictures = [*map(_picture, opening.references)]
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
