"""The ar stage: it generates a grid of tokens for each picture, and makes the DiT's conditions from them."""

import math
from concurrent.futures import Future

import torch
from msgspec.structs import replace
from torch import Tensor

from omnitriton.engine.generation import pack_sampling
from omnitriton.families.mammoth import Mammoth
from omnitriton.families.mammoth.backbone import Backbone
from omnitriton.families.mammoth.condition import Conditioner
from omnitriton.families.mammoth.config import PICTURE_SAMPLING_FILE, VAE_SCALE
from omnitriton.families.mammoth.picture_model import GridGeneration, PictureModel
from omnitriton.families.mammoth.template import Template
from omnitriton.protocol.errors import RequestError, SetupError
from omnitriton.protocol.messages import Array, DiffusionRequest, DitRequest, Open
from omnitriton.protocol.parameters import DiffusionParameters
from omnitriton.stages.arrays import to_array
from omnitriton.stages.autoregressive import AutoregressiveWorker, check_fits, generate
from omnitriton.stages.cache import ContentCache
from omnitriton.stages.diffusion import validation
from omnitriton.stages.encoder.pool import DecodePool
from omnitriton.stages.tasks import TaskGroup, wait
from omnitriton.stages.thinker.worker import default_sampling
from omnitriton.stages.worker import Job, Port

CELL = 32  # pixels along the side of a token of the grid
SIZE = 1024, 1024
STEPS = 50
GUIDANCE = 9.0
AR_GUIDANCE = 6.0
USUAL_TOP_K = 50  # transformers'
UNSHIFTED_SIDE = 40  # latents. A larger picture spends more of its steps where there is much noise
ANSWER_START = 10  # tokens at the prompt's end, which are all that the unconditional branch has
# The makers' own.
NEGATIVE_PROMPT = (
    "deformed, blurry, over saturation, bad anatomy, disfigured, poorly drawn face, mutation, mutated, extra_limb, "
    "ugly, poorly drawn hands, fused fingers, messy drawing, broken legs censor, censored, censor_bar "
    "Create an image from the instruction."
)
KEYS = ("n", "guidance_scale", "ar_guidance_scale", "negative_prompt", "flow_shift", *validation.SAMPLING_KEYS)


class MammothAr(AutoregressiveWorker):
    """Owns the engine and the cache of negative conditions. A request is a coroutine on the engine thread."""

    def __init__(
        self, family: Mammoth, model: PictureModel, backbone: Backbone, conditioner: Conditioner, template: Template
    ) -> None:
        super().__init__(model.engine)
        self._family = family
        self._first = family.config.llm_config.first_picture_token
        self._backbone = backbone
        self._conditioner = conditioner
        self._template = template
        self._pool = DecodePool()
        self._negatives = ContentCache[Array](16)
        self._sampling = default_sampling(family.checkpoint, 1, PICTURE_SAMPLING_FILE)
        if self._sampling.top_k is None:
            self._sampling = replace(self._sampling, top_k=USUAL_TOP_K)
        prompt = template.picture_prompt("Hi", 32, 32)
        if prompt[-1] != template.grid_start:
            raise SetupError(f"the chat template of {family.checkpoint.name} cannot ask for a picture (t2i_generate)")
        if model.device.is_cuda:
            self._condition(prompt, [0] * 32 * 33)
            model.device.release_unused()

    def open(self, port: Port, opening: Open) -> Job:
        if not isinstance(opening, DiffusionRequest):
            raise self.refusal()
        given = self._complete(opening)
        job = TaskGroup(port)
        job.spawn(self._serve(job, opening.text, given))
        return job

    def counters(self) -> dict[str, int]:
        return super().counters() | {"prompt_cache_hits": self._negatives.hits}

    def _complete(self, request: DiffusionRequest) -> DiffusionParameters:
        capabilities = self._family.capabilities
        validation.check_request(request, capabilities)
        if request.images:
            raise RequestError("image", f"{capabilities.model} edits no picture here: it makes them from text alone")
        validation.check_keys(request.parameters, KEYS)
        given = validation.filled(
            request.parameters, SIZE, STEPS, guidance_scale=GUIDANCE, ar_guidance_scale=AR_GUIDANCE
        )
        validation.check_limits(given, self._family.settings, CELL)
        side = math.sqrt((given.width or 0) * (given.height or 0)) / VAE_SCALE
        return replace(given, flow_shift=given.flow_shift or side / UNSHIFTED_SIDE)

    async def _serve(self, job: TaskGroup, text: str, given: DiffusionParameters) -> None:
        assert given.width and given.height
        rows = given.height // CELL
        columns = given.width // CELL
        count = rows * (columns + 1)
        prompt = await wait(self._pool.call(self._template.picture_prompt, text, rows, columns))
        check_fits("text_input", len(prompt), self.engine.context)
        if len(prompt) + count > self.engine.context:
            needed = f"the prompt and a picture of that size need {len(prompt) + count} tokens"
            raise validation.refuse("width", f"{needed}, and the context holds {self.engine.context}")
        negative = [await self._negative(given.negative_prompt)] if (given.guidance_scale or 0) > 1 else []
        generations = [self._generation(prompt, given, columns, count, number) for number in range(given.n)]
        tasks: list[Future[Array]] = [job.spawn(self._picture(job.port, each)) for each in generations]
        conditions = [await wait(task) for task in tasks]
        channels = self._family.config.gen_dit_config.in_channels
        shape = given.n, channels, given.height // VAE_SCALE, given.width // VAE_SCALE
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(given.seed))
        job.port.forward(DitRequest(given, prompts=conditions + negative, noise=to_array(noise)))
        job.port.finish(usage=(len(prompt), given.n * count))

    async def _negative(self, text: str | None) -> Array:
        tokens = await wait(self._pool.call(self._template.negative_prompt, NEGATIVE_PROMPT if text is None else text))
        check_fits("sampling_parameters.negative_prompt", len(tokens), self.engine.context)
        return self._negatives.get_or_make(text, lambda: to_array(self._conditioner.words(self._states(tokens))))

    def _generation(
        self, prompt: list[int], given: DiffusionParameters, columns: int, count: int, number: int
    ) -> GridGeneration:
        return GridGeneration(
            [(token - self._first,) for token in prompt],
            sampler_rows=pack_sampling(given.over(self._sampling), given.seed, f"ar {number}")[None],
            max_samples=count,
            scale=max(given.ar_guidance_scale or 0, 1),
            condition=max(len(prompt) - ANSWER_START, 0),
            prompt=prompt,
            columns=columns,
        )

    async def _picture(self, port: Port, generation: GridGeneration) -> Array:
        await generate(self, port, generation, lambda _: False)
        return self._condition(generation.prompt, generation.history)

    def _condition(self, prompt: list[int], samples: list[int]) -> Array:
        """The words' rows, and then those that sum up the picture's tokens."""
        config = self._family.config
        tokens = [*prompt, *(self._first + sample for sample in samples), self._template.picture_end]
        states = self._states(tokens)
        in_picture = torch.tensor(tokens) >= self._first
        words = ~in_picture & config.conditions_on_text
        if not (config.on_qwen3 and config.gen_text_condition_with_answer):
            words[len(prompt) - ANSWER_START :] = False
        rows = self._conditioner.words(states[words]), self._conditioner.picture(states[in_picture])
        return to_array(torch.cat(rows))

    def _states(self, tokens: list[int]) -> Tensor:
        self.engine.model.device.activate()
        return self._backbone.states(tokens)
