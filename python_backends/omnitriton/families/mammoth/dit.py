"""The dit stage. Each picture has a condition of its own, and all of a request's have one negative condition."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from omnitriton.engine.diffusion_scheduler import DenoisingRun
from omnitriton.families.mammoth import Mammoth
from omnitriton.families.mammoth.config import PATCH, VAE_SCALE
from omnitriton.families.mammoth.transformer import Rows, Transformer
from omnitriton.layers.weights import Weights
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Array, DitRequest, VaeRequest
from omnitriton.protocol.parameters import DiffusionParameters
from omnitriton.stages.arrays import to_array, to_tensor
from omnitriton.stages.diffusion.denoising import DenoisingWorker
from omnitriton.stages.diffusion.noise_schedule import shifted_sigmas
from omnitriton.stages.diffusion.patches import to_latents, to_tokens
from omnitriton.stages.diffusion.validation import check_limits


@dataclass(eq=False, kw_only=True)
class MammothRun(DenoisingRun):
    conditions: list[Array]  # the picture's, and with guidance the negative one
    guidance: float
    times: list[float]  # [steps + 1], from 0, which is noise, to 1
    tokens: Tensor  # [rows, columns, channels of a token], float32
    branches: list[tuple[Rows, Tensor]] = field(default_factory=list)  # on the device, from its first step on


class MammothDit(DenoisingWorker[MammothRun]):
    """Owns the DiT and the runs in progress. The dit stage's engine thread runs it."""

    def __init__(self, family: Mammoth, weights: Weights) -> None:
        super().__init__(family.settings, weights.device)
        self._config = family.config
        self.model = Transformer(weights, family.config)
        if self.device.is_cuda:
            self._warm_up()

    def make_runs(self, opening: DitRequest) -> list[MammothRun]:
        given = opening.parameters
        check_limits(given, self.settings, PATCH * VAE_SCALE)
        if not opening.noise or not given.num_inference_steps or not self._is_valid(opening):
            raise RequestError("in", "the message is not for this model")
        times = (1 - shifted_sigmas(given.num_inference_steps, given.flow_shift or 1)).tolist()
        guidance = given.guidance_scale or 1
        runs = []
        for condition, noise in zip(opening.prompts, to_tensor(opening.noise).float(), strict=False):
            conditions = [condition, *opening.prompts[given.n :]]
            grid = to_tokens(noise)
            rows = sum(grid.shape[:2].numel() + each.shape[0] for each in conditions)
            runs.append(
                MammothRun(rows, len(times) - 1, (), conditions=conditions, guidance=guidance, times=times, tokens=grid)
            )
        return runs

    def advance(self, batch: list[MammothRun]) -> None:
        for run in batch:
            run.branches = run.branches or [self._branch(run, condition) for condition in run.conditions]
        grids = [run.tokens.to(self.device.place) for run in batch]
        times = [run.times[run.done] for run in batch]
        flows = self.model.velocities([grid.flatten(0, 1) for grid in grids], times, [run.branches for run in batch])
        stepped = [*map(_euler_step, batch, grids, flows)]
        for run, tokens in zip(batch, stepped, strict=True):
            run.tokens = tokens
            run.done += 1

    def result(self, opening: DitRequest, runs: list[MammothRun]) -> VaeRequest | None:
        if any(run.done < run.steps for run in runs):
            return None
        return VaeRequest(opening.parameters, to_array(torch.stack([to_latents(run.tokens) for run in runs])))

    def discard(self, run: MammothRun) -> None:
        run.branches = []

    def _branch(self, run: MammothRun, condition: Array) -> tuple[Rows, Tensor]:
        context = self.model.context(to_tensor(condition).to(self.device.place, self.device.dtype))
        return context, self.model.picture_rope(context, *run.tokens.shape[:2])

    def _is_valid(self, opening: DitRequest) -> bool:
        """Anyone can call a stage."""
        given = opening.parameters
        shape = self._config.gen_dit_config
        noise = given.n, shape.in_channels, (given.height or 0) // VAE_SCALE, (given.width or 0) // VAE_SCALE
        longest = self._config.llm_config.text_config.max_position_embeddings
        return (
            bool(opening.noise and opening.noise.shape == noise)
            and given.n <= len(opening.prompts) <= given.n + 1
            and all(each.shape[1:] == (shape.hidden_size,) for each in opening.prompts)
            and all(1 <= each.shape[0] <= longest for each in opening.prompts)
        )

    @torch.no_grad()
    def _warm_up(self) -> None:
        shape = self._config.gen_dit_config
        given = DiffusionParameters(width=512, height=512, num_inference_steps=1)
        noise = torch.ones(1, shape.in_channels, 512 // VAE_SCALE, 512 // VAE_SCALE)
        conditions = [to_array(torch.ones(rows, shape.hidden_size)) for rows in (128, 75)]
        self.advance(self.make_runs(DitRequest(given, prompts=conditions, noise=to_array(noise))))
        self.device.release_unused()


def _euler_step(run: MammothRun, grid: Tensor, flows: Tensor) -> Tensor:
    flow = flows[1].lerp(flows[0], run.guidance) if len(flows) > 1 else flows[0]
    return grid.add(flow.view(grid.shape), alpha=run.times[run.done + 1] - run.times[run.done])
