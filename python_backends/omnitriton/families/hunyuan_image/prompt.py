"""Checks a request, and turns it into a prompt, its pictures' vectors and the noise. It runs beside the engine."""

import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, get_args

import torch
from msgspec.structs import replace
from torch import Tensor

from omnitriton.families.hunyuan_image import HunyuanImage
from omnitriton.families.hunyuan_image.config import Task, system_prompt
from omnitriton.families.hunyuan_image.image_encoder import ImageEncoder
from omnitriton.families.hunyuan_image.template import Prompt, Template
from omnitriton.protocol.messages import DiffusionRequest, Media
from omnitriton.protocol.parameters import DiffusionParameters
from omnitriton.stages.autoregressive import check_fits
from omnitriton.stages.context import StageContext
from omnitriton.stages.diffusion import validation
from omnitriton.stages.diffusion.serial_worker import SerialWorker
from omnitriton.stages.worker import Port

MOST_PICTURES = 3
AR_KEYS = ("max_tokens", *validation.SAMPLING_KEYS)
MARGIN = 8  # positions for the marks around what the model writes


class PreparedPrompt(NamedTuple):
    parameters: DiffusionParameters  # with no gaps, but for a size that is left to the model
    prompt: Prompt
    media: list[Media]
    generator: torch.Generator  # it has sampled the pictures' latents, and samples the noise next


class PromptWorker(SerialWorker):
    """Owns the image encoder and the tokenised system prompts. The ar stage's side thread runs it."""

    takes = DiffusionRequest

    def __init__(
        self, context: StageContext[HunyuanImage], template: Template, table: Tensor, max_positions: int
    ) -> None:
        family = context.family
        super().__init__(context)
        self._family = family
        self._operator_defaults = json.loads(self.settings.default_draw_parameters)
        self._template = template
        self._max_positions = max_positions
        self._separator = table[template.ids["<joint_img_sep>"]]
        systems = {task: system_prompt(family.checkpoint, family.defaults, task) for task in get_args(Task)}
        self._prefixes = {task: template.before_pictures(system) for task, system in systems.items()}
        self._image_encoder = ImageEncoder(context.open_weights(), family.config) if family.defaults.instruct else None
        self.device.synchronize()

    def prepare(self, begin: Callable[[PreparedPrompt], None], port: Port, opening: DiffusionRequest) -> None:
        given = self._complete(opening.parameters)
        template = self._template
        pending = []
        prompt = self._prefixes[given.bot_task]
        for picture in validation.read_pictures(opening.images, MOST_PICTURES):
            assert self._image_encoder
            size = template.sizes[template.ratio(picture.size)]
            own, first = template.picture(size, self._image_encoder.rows(size))
            pending.append(
                partial(self._image_encoder.encode, picture, size, len(prompt.tokens) + first, self._separator)
            )
            prompt += own
        prompt += template.after_pictures(opening.text)
        check_fits("text_input", len(prompt.tokens) + MARGIN, self._max_positions)
        given = replace(given, max_tokens=min(given.max_tokens or 1, self._max_positions - len(prompt.tokens) - MARGIN))
        generator = torch.Generator().manual_seed(given.seed)
        port.defer(partial(begin, PreparedPrompt(given, prompt, [encode(generator) for encode in pending], generator)))

    def _complete(self, given: DiffusionParameters) -> DiffusionParameters:
        usual = self._family.defaults
        config = self._family.config
        task = given.bot_task or usual.bot_task
        # The operator's defaults for the text come with every request, and must not fail one that asks for no text.
        ar_keys = [key for key in AR_KEYS if task != "image" or key in self._operator_defaults]
        validation.check_keys(given, ("n", "guidance_scale", "flow_shift", "bot_task", *ar_keys))
        sampling = given.over(usual.sampling)
        given = replace(
            given,
            bot_task=task,
            num_inference_steps=given.num_inference_steps or usual.diff_infer_steps,
            guidance_scale=usual.diff_guidance_scale if given.guidance_scale is None else given.guidance_scale,
            **{key: getattr(sampling, key) for key in AR_KEYS},
        )
        side = config.image_base_size  # no size that the model may choose has more pixels than this square
        sized = given if given.width else replace(given, width=side, height=side)
        validation.check_limits(sized, self.settings, config.vae.ffactor_spatial)
        return given
