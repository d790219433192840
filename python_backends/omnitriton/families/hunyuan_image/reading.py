"""Checks a request, and turns it into a prompt, its pictures' vectors and the noise. It runs beside the engine."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, get_args

import torch
from msgspec.structs import replace
from torch import Tensor

from omnitriton.families.drawing import checks
from omnitriton.families.drawing.lane import LaneWorker
from omnitriton.families.generating import check_fits
from omnitriton.families.hunyuan_image.config import Task, system_prompt
from omnitriton.families.hunyuan_image.pictures import Eyes
from omnitriton.families.hunyuan_image.template import Prompt, Template
from omnitriton.messages import Drawing, Media
from omnitriton.parameters import DrawParameters
from omnitriton.worker import Port

if TYPE_CHECKING:
    from omnitriton.families.hunyuan_image import HunyuanImage

MOST_PICTURES = 3
MARGIN = 8  # positions for the marks around what the model writes


class Order(NamedTuple):
    parameters: DrawParameters  # with no gaps, but for a size that is left to the model
    prompt: Prompt
    media: list[Media]
    generator: torch.Generator  # the noise follows the draws for the pictures' latents


class Reader(LaneWorker):
    takes = Drawing

    def __init__(self, family: "HunyuanImage", template: Template, table: Tensor, context: int) -> None:
        super().__init__(family.open_parts())
        self._family, self._template, self._context = family, template, context
        self._separator = table[template.ids["<joint_img_sep>"]]
        systems = {task: system_prompt(family.checkpoint, family.defaults, task) for task in get_args(Task)}
        self._starts = {task: template.before_pictures(system) for task, system in systems.items()}
        self._eyes = Eyes(family.open_weights(), family.config) if family.inputs else None
        self.device.synchronize()

    def read(self, begin: Callable[[Order], None], port: Port, opening: Drawing) -> None:
        given, template, placed = self._complete(opening.parameters), self._template, []
        prompt = self._starts[given.bot_task]
        for picture in checks.read_pictures(opening.images, MOST_PICTURES):
            assert self._eyes
            size = template.sizes[template.ratio(picture.size)]
            own, first = template.picture(size, self._eyes.rows(size))
            placed.append(partial(self._eyes.look, picture, size, len(prompt.tokens) + first, self._separator))
            prompt += own
        prompt += template.after_pictures(opening.text)
        check_fits("text_input", len(prompt.tokens) + MARGIN, self._context)
        given = replace(given, max_tokens=min(given.max_tokens or 1, self._context - len(prompt.tokens) - MARGIN))
        generator = torch.Generator().manual_seed(given.seed)
        port.defer(partial(begin, Order(given, prompt, [look(generator) for look in placed], generator)))

    def _complete(self, given: DrawParameters) -> DrawParameters:
        usual, config = self._family.defaults, self._family.config
        task = given.bot_task or usual.bot_task
        writing = () if task == "image" else ("max_tokens", *checks.DRAWS)
        checks.check_keys(given, ("n", "guidance_scale", "bot_task", *writing))
        sampling = given.over(usual.sampling)
        given = replace(
            given,
            bot_task=task,
            num_inference_steps=given.num_inference_steps or usual.diff_infer_steps,
            guidance_scale=usual.diff_guidance_scale if given.guidance_scale is None else given.guidance_scale,
            **{key: getattr(sampling, key) for key in ("max_tokens", *checks.DRAWS)},
        )
        side = config.image_base_size  # no size that the model may choose has more pixels than this square
        sized = given if given.width else replace(given, width=side, height=side)
        checks.check_limits(sized, self.settings, config.vae.ffactor_spatial)
        return given
