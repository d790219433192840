"""Flow matching on our own blocks: pictures of any sizes, at any steps, with both guidance branches, in one pass."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.engine.diffusion_scheduler import DenoisingRun
from omnitriton.layers.joint_dit import JointBlock, JointBlocks, Member
from omnitriton.layers.projection import ProjectionContext, project_all
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Array, DitRequest, VaeRequest
from omnitriton.stages.arrays import to_array, to_tensor
from omnitriton.stages.context import StageContext
from omnitriton.stages.diffusion.block_shard import BlockShard
from omnitriton.stages.diffusion.components import Components
from omnitriton.stages.diffusion.denoising import DenoisingWorker, cache_dit, step_cache_config
from omnitriton.stages.diffusion.noise_schedule import scheduler_for
from omnitriton.stages.diffusion.parallel import check_ranks, check_tokens, start_ranks, step_ranks

PATCH = 2  # latents along a token's side
AHEAD = 16  # steps whose modulations are computed at once: their weights are up to a third of a model's
AHEAD_OFFLOADED = 64  # when those weights have to be copied from the host
# Groups of rows. References take the last group, which may be the picture's.
TEXT = 0
PICTURE = 1


class Branch(NamedTuple):
    """What stays the same in every step, for the prompt or for the negative prompt. Rows have the model's width."""

    text: Tensor
    text_rope: Tensor
    picture_rope: Tensor  # of the picture's rows, and then the references'
    prior: Tensor | None = None  # added to the picture's rows
    references: tuple[Tensor, ...] = ()
    memory: list[Tensor] | None = None


@dataclass(eq=False, kw_only=True)
class FlowRun(DenoisingRun):
    """One picture."""

    opening: DitRequest
    noise: Tensor  # [channels, rows, columns], on the host
    scheduler: Any
    times: Tensor  # of the steps that it takes
    latents: Tensor | None = None  # [tokens, channels of a patch], float32
    branches: list[Branch] = field(default_factory=list)
    inpainting: tuple[Tensor, Tensor, Tensor] | None = None  # a mask, and the source and noise for outside it
    ahead: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # coming steps' time embeddings and modulations


def to_tokens(latents: Tensor) -> Tensor:
    return F.pixel_unshuffle(latents, PATCH).flatten(1).T.contiguous()


class FlowMatchingWorker(DenoisingWorker[FlowRun]):
    """Owns the DiT and the other ranks. The dit stage's engine thread runs it.

    A family gives the blocks, and what lies around them in diffusers' `model`.
    """

    groups: int

    def __init__(self, components: Components, model: Any) -> None:
        super().__init__(components.settings, components.device)
        check_ranks(self.settings, model.config.num_attention_heads)
        self.model = model
        self._ahead = AHEAD_OFFLOADED if self.settings.enable_cpu_offload else AHEAD
        self._scheduler = components.load("scheduler")
        ops = self.device.ops.for_joint_attention(self.device.dtype, model.config.attention_head_dim)
        self.projections = ProjectionContext(ops, self.device.place, components.weight_device, components.wants_fp8())
        blocks = [self.take_block(index, block) for index, block in enumerate(model.transformer_blocks)]
        self.blocks = components.place_blocks(JointBlocks(blocks), [*blocks])
        self.shard = BlockShard(self.settings, self.blocks, self.projections)
        if self.device.split.rank:  # it keeps only its shard
            return
        project_all(model, self.projections)
        components.place_model(model)
        self._packed: list[FlowRun] = []
        self._ranks = start_ranks(components, self.shard, partial(_shard_of, type(self)))
        if self.caches_steps:
            _enable_step_cache(self.blocks)
        if self.device.is_cuda:
            with torch.no_grad():
                runs = self.make_runs(self.warm_up_request())
                self.advance(runs)
            self.discard(runs[0])
            self.device.release_unused()

    @classmethod
    def build(cls: Any, context: StageContext) -> "FlowMatchingWorker":
        """A family's subclass is made from the components alone, on every rank."""
        return cls(Components.open(context))

    def take_block(self, index: int, block: Any) -> JointBlock:
        """Leaves only the modulation's weights in `block`."""
        raise NotImplementedError

    def warm_up_request(self) -> DitRequest:
        """Any request, to compile the kernels with."""
        raise NotImplementedError

    def schedule(self, scheduler: Any, steps: int, tokens: int) -> None:
        raise NotImplementedError

    def make_branches(self, run: FlowRun) -> list[Branch]:
        raise NotImplementedError

    def embed(self, tokens: Tensor) -> Tensor:
        raise NotImplementedError

    def modulations(self, run: FlowRun, times: Tensor) -> tuple[Tensor, Tensor]:
        """Time embeddings [steps, any], and modulations [steps, blocks, groups, 6, width]."""
        raise NotImplementedError

    def guide(self, run: FlowRun, positive: Tensor, negative: Tensor) -> Tensor:
        raise NotImplementedError

    def tensor(self, array: Array, dtype: torch.dtype | None = None) -> Tensor:
        return to_tensor(array).to(self.device.place, dtype or self.device.dtype)

    def make_runs(self, opening: DitRequest) -> list[FlowRun]:
        given = opening.parameters
        runs = []
        if not opening.noise or not 1 <= len(opening.prompts) <= 2 or not given.num_inference_steps:
            raise RequestError("in", "the message is not for this model")
        for noise in to_tensor(opening.noise):
            scheduler = scheduler_for(self._scheduler, given)
            tokens = noise[0].numel() // PATCH**2
            total = given.num_inference_steps
            self.schedule(scheduler, total, tokens)
            check_tokens(tokens, self.settings)
            skipped = int(total - total * (given.strength or 1))
            scheduler.set_begin_index(skipped)
            seen = tokens + sum(each.shape[-1] * each.shape[-2] // PATCH**2 for each in opening.references)
            rows = sum(seen + each.shape[0] for each in opening.prompts)
            key = (given.lora, given.lora_scale)
            times = scheduler.timesteps[skipped:].to(self.device.place)
            runs.append(FlowRun(rows, len(times), key, opening=opening, noise=noise, scheduler=scheduler, times=times))
        return runs

    def advance(self, batch: list[FlowRun]) -> None:
        given = batch[0].opening.parameters
        self.projections.lora = given.lora
        self.projections.lora_scale = 1 if given.lora_scale is None else given.lora_scale
        for run in batch:
            if run.latents is None:
                self._begin(run)
            if not run.ahead:
                run.ahead = list(zip(*self.modulations(run, run.times[run.done :][: self._ahead]), strict=True))
        x = self._through_blocks(batch)
        starts = iter(rows.picture.start for rows in self.shard.sequences)
        flows = [self._velocity(run, [x[next(starts) :] for _ in run.branches]) for run in batch]
        for run, flow in zip(batch, flows, strict=True):
            self._scheduler_step(run, flow)

    def result(self, opening: DitRequest, runs: list[FlowRun]) -> VaeRequest | None:
        if any(run.done < run.steps for run in runs):
            return None
        _, rows, columns = runs[0].noise.shape
        patches = torch.stack([run.latents.T for run in runs if run.latents is not None])
        latents = F.pixel_shuffle(patches.unflatten(2, (rows // PATCH, columns // PATCH)), PATCH)
        return VaeRequest(opening.parameters, to_array(latents))

    def discard(self, run: FlowRun) -> None:
        run.branches = []
        run.ahead = []
        self._packed = []
        if not self.scheduler.runs:
            self._ranks.call("release")

    def counters(self) -> dict[str, int]:
        return super().counters() | {"ranks": self.settings.ranks}

    def _begin(self, run: FlowRun) -> None:
        opening = run.opening
        run.branches = self.make_branches(run)
        noise = to_tokens(run.noise.to(self.device.place, torch.float32))
        latents = noise
        if opening.source:
            source = to_tokens(self.tensor(opening.source, torch.float32))
            latents = source.lerp(noise, float(run.scheduler.sigmas[run.scheduler.begin_index]))
            if opening.mask:
                run.inpainting = to_tokens(self.tensor(opening.mask, torch.float32).expand_as(run.noise)), source, noise
        if self.caches_steps:
            cache_dit.refresh_context(self.blocks, num_inference_steps=run.steps)
        run.latents = latents

    def _through_blocks(self, batch: list[FlowRun]) -> Tensor:
        members = None  # as in the last step
        if self._packed != batch:
            members = [self.member(branch, at) for at, run in enumerate(batch) for branch in run.branches]
        x = self._rows(batch)
        mods = torch.cat([run.ahead[0][1] for run in batch], 1)
        self._packed = []
        x = step_ranks(self._ranks, "step", x, mods, members, self.projections.lora, self.projections.lora_scale)
        self._packed = batch
        return x

    def member(self, branch: Branch, place: int) -> Member:
        """`place` is its run's in the batch."""
        references = sum(map(len, branch.references))
        counts = torch.tensor([len(branch.text), len(branch.picture_rope) - references, references])
        groups = torch.tensor([TEXT, PICTURE, self.groups - 1], dtype=torch.int32).repeat_interleave(counts)
        return Member(branch.text_rope, branch.picture_rope, groups + place * self.groups, branch.memory)

    def _rows(self, batch: list[FlowRun]) -> Tensor:
        rows = [branch.text for run in batch for branch in run.branches]
        for run in batch:
            assert run.latents is not None
            picture = self.embed(run.latents.to(self.device.dtype))
            for branch in run.branches:
                rows += [picture if branch.prior is None else picture + branch.prior, *branch.references]
        return torch.cat(rows)

    def _velocity(self, run: FlowRun, outputs: list[Tensor]) -> Tensor:
        assert run.latents is not None
        pictures = torch.stack([rows[: len(run.latents)] for rows in outputs])
        flows = self.model.proj_out(self.model.norm_out(pictures, run.ahead[0][0][None])).float()
        return flows[0] if len(flows) == 1 else self.guide(run, *flows)

    def _scheduler_step(self, run: FlowRun, flow: Tensor) -> None:
        latents = run.scheduler.step(flow, run.times[run.done], run.latents, return_dict=False)[0]
        if run.inpainting:
            mask, source, noise = run.inpainting
            latents = source.lerp(noise, float(run.scheduler.sigmas[run.scheduler.step_index])).lerp(latents, mask)
        run.latents = latents
        run.done += 1
        run.ahead = run.ahead[1:]


def _shard_of(kind: Any, components: Components) -> BlockShard:
    return kind(components).shard


def _enable_step_cache(blocks: JointBlocks) -> None:
    adapter = cache_dit.BlockAdapter(
        transformer=blocks,
        blocks=blocks.transformer_blocks,
        forward_pattern=cache_dit.ForwardPattern.Pattern_3,
        check_forward_pattern=False,
    )
    cache_dit.enable_cache(
        adapter, cache_config=step_cache_config(len(blocks.transformer_blocks), num_inference_steps=50)
    )
