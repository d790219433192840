"""Flow matching on our own blocks: pictures of any sizes, at any steps, with both guidance branches, in one pass."""

import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.engine.steps import Run
from omnitriton.errors import RequestError
from omnitriton.families.arrays import to_array, to_tensor
from omnitriton.families.drawing.denoising import DenoisingWorker, step_cache, step_cache_config
from omnitriton.families.drawing.parts import Parts
from omnitriton.families.drawing.ranks import Ranks, check_ranks, check_tokens
from omnitriton.families.drawing.sharing import BlockShare
from omnitriton.layers.joint import JointBlock, JointBlocks, Member
from omnitriton.layers.joint_ops import joint_ops
from omnitriton.layers.projection import Workshop, project_all
from omnitriton.messages import Array, Denoising, Rendering

PATCH = 2  # latents along a token's side
AHEAD = 16  # steps whose modulations are computed at once: their weights are up to a third of a model's
TEXT, PICTURE = 0, 1  # groups of rows. References take the last group, which may be the picture's


class Branch(NamedTuple):
    """What stays the same in every step, for the prompt or for the negative prompt. Rows have the model's width."""

    text: Tensor
    text_rope: Tensor
    picture_rope: Tensor  # of the picture's rows, and then the references'
    prior: Tensor | None = None  # added to the picture's rows
    references: tuple[Tensor, ...] = ()
    memory: list[Tensor] | None = None


@dataclass(eq=False, kw_only=True)
class FlowRun(Run):
    """One picture."""

    opening: Denoising
    noise: Tensor  # [channels, rows, columns], on the host
    scheduler: Any
    times: Tensor  # of the steps that it takes
    latents: Tensor | None = None  # [tokens, channels of a patch], float32
    branches: list[Branch] = field(default_factory=list)
    kept: tuple[Tensor, Tensor, Tensor] | None = None  # a mask, and the source and noise for what lies outside it
    ahead: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # coming steps' time embeddings and modulations


def to_tokens(latents: Tensor) -> Tensor:
    return F.pixel_unshuffle(latents, PATCH).flatten(1).T.contiguous()


class FlowWorker(DenoisingWorker[FlowRun]):
    """A family gives the blocks, and what lies around them in diffusers' `model`."""

    groups: int

    def __init__(self, parts: Parts, model: Any) -> None:
        super().__init__(parts)
        check_ranks(self.settings, model.config.num_attention_heads)
        self.model, self._scheduler = model, parts.load("scheduler")
        ops = joint_ops(self.device, model.config.attention_head_dim)
        self.shop = Workshop(ops, self.device.place, parts.home, parts.wants_fp8())
        blocks = [self.take_block(index, block) for index, block in enumerate(model.transformer_blocks)]
        self.blocks = parts.settle(JointBlocks(blocks))
        self.share = BlockShare(self.settings, self.blocks, self.shop)
        if self.device.split.rank:  # it keeps only its share
            return
        project_all(model, self.shop)
        parts.settle(model)
        self._packed: list[FlowRun] = []
        self._ranks = Ranks(parts, self.share, partial(_share_of, type(self)))
        if self.caches_steps:
            _enable_step_cache(self.blocks)
        if self.device.is_cuda:
            with torch.no_grad():
                self.advance(runs := self.make_runs(self.rehearsal()))
            self.discard(runs[0])
            self.device.release_unused()

    def take_block(self, index: int, block: Any) -> JointBlock:
        """Leaves only the modulation's weights in `block`."""
        raise NotImplementedError

    def rehearsal(self) -> Denoising:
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

    def make_runs(self, opening: Denoising) -> list[FlowRun]:
        given, runs = opening.parameters, []
        if not opening.noise or not 1 <= len(opening.prompts) <= 2 or not given.num_inference_steps:
            raise RequestError("in", "the message is not for this model")
        for noise in to_tensor(opening.noise):
            scheduler, tokens = copy.deepcopy(self._scheduler), noise[0].numel() // PATCH**2
            self.schedule(scheduler, total := given.num_inference_steps, tokens)
            check_tokens(tokens, self.settings)
            scheduler.set_begin_index(skipped := int(total - total * (given.strength or 1)))
            seen = tokens + sum(each.shape[-1] * each.shape[-2] // PATCH**2 for each in opening.references)
            rows, key = sum(seen + each.shape[0] for each in opening.prompts), (given.lora, given.lora_scale)
            times = scheduler.timesteps[skipped:].to(self.device.place)
            runs.append(FlowRun(rows, len(times), key, opening=opening, noise=noise, scheduler=scheduler, times=times))
        return runs

    def advance(self, batch: list[FlowRun]) -> None:
        given = batch[0].opening.parameters
        self.shop.lora, self.shop.lora_scale = given.lora, 1 if given.lora_scale is None else given.lora_scale
        for run in batch:
            if run.latents is None:
                self._begin(run)
            if not run.ahead:
                run.ahead = list(zip(*self.modulations(run, run.times[run.done :][:AHEAD]), strict=True))
        x = self._through_blocks(batch)
        starts = iter(rows.picture.start for rows in self.share.sequences)
        flows = [self._flow(run, [x[next(starts) :] for _ in run.branches]) for run in batch]
        for run, flow in zip(batch, flows, strict=True):
            self._move(run, flow)

    def result(self, opening: Denoising, runs: list[FlowRun]) -> Rendering | None:
        if any(run.done < run.steps for run in runs):
            return None
        _, rows, columns = runs[0].noise.shape
        patches = torch.stack([run.latents.T for run in runs if run.latents is not None])
        latents = F.pixel_shuffle(patches.unflatten(2, (rows // PATCH, columns // PATCH)), PATCH)
        return Rendering(opening.parameters, to_array(latents))

    def discard(self, run: FlowRun) -> None:
        run.branches, run.ahead, self._packed = [], [], []
        if not self.scheduler.runs:
            self._ranks.call("rest")

    def counters(self) -> dict[str, int]:
        return super().counters() | {"ranks": self.settings.ranks}

    def _begin(self, run: FlowRun) -> None:
        opening, run.branches = run.opening, self.make_branches(run)
        latents = noise = to_tokens(run.noise.to(self.device.place, torch.float32))
        if opening.source:
            source = to_tokens(self.tensor(opening.source, torch.float32))
            latents = source.lerp(noise, float(run.scheduler.sigmas[run.scheduler.begin_index]))
            if opening.mask:
                run.kept = to_tokens(self.tensor(opening.mask, torch.float32).expand_as(run.noise)), source, noise
        if self.caches_steps:
            step_cache().refresh_context(self.blocks, num_inference_steps=run.steps)
        run.latents = latents

    def _through_blocks(self, batch: list[FlowRun]) -> Tensor:
        members = None  # as in the last step
        if self._packed != batch:
            members = [self.member(branch, at) for at, run in enumerate(batch) for branch in run.branches]
        x, mods, self._packed = self._rows(batch), torch.cat([run.ahead[0][1] for run in batch], 1), []
        x, self._packed = self._ranks.run("step", x, mods, members, self.shop.lora, self.shop.lora_scale), batch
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

    def _flow(self, run: FlowRun, outputs: list[Tensor]) -> Tensor:
        assert run.latents is not None
        pictures = torch.stack([rows[: len(run.latents)] for rows in outputs])
        flows = self.model.proj_out(self.model.norm_out(pictures, run.ahead[0][0][None])).float()
        return flows[0] if len(flows) == 1 else self.guide(run, *flows)

    def _move(self, run: FlowRun, flow: Tensor) -> None:
        latents = run.scheduler.step(flow, run.times[run.done], run.latents, return_dict=False)[0]
        if run.kept:
            mask, source, noise = run.kept
            latents = source.lerp(noise, float(run.scheduler.sigmas[run.scheduler.step_index])).lerp(latents, mask)
        run.latents, run.done, run.ahead = latents, run.done + 1, run.ahead[1:]


def _share_of(kind: Any, parts: Parts) -> BlockShare:
    return kind(parts).share


def _enable_step_cache(blocks: JointBlocks) -> None:
    cache_dit = step_cache()
    adapter = cache_dit.BlockAdapter(
        transformer=blocks,
        blocks=blocks.transformer_blocks,
        forward_pattern=cache_dit.ForwardPattern.Pattern_3,
        check_forward_pattern=False,
    )
    cache_dit.enable_cache(
        adapter, cache_config=step_cache_config(len(blocks.transformer_blocks), num_inference_steps=50)
    )
