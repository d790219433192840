"""The dit stage. A step has up to four branches: with everything, and without the text, the faces or the voices."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from diffusers import UniPCMultistepScheduler
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from omnitriton.engine.diffusion_scheduler import BUDGET, DenoisingRun
from omnitriton.families.dreamid import DreamID, positions
from omnitriton.families.dreamid.config import (
    AUDIO_CHANNELS,
    AUDIO_LATENTS,
    TEXT_TOKENS,
    VAE_SCALE,
    VIDEO_CHANNELS,
    VIDEO_LATENTS,
)
from omnitriton.families.dreamid.transformer import Pair, Side, Transformer
from omnitriton.families.pipelines.wan import ATTENTION
from omnitriton.layers.weights import Weights
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Array, DitRequest, VaeRequest
from omnitriton.protocol.parameters import DiffusionParameters
from omnitriton.stages.arrays import to_array, to_tensor
from omnitriton.stages.diffusion.denoising import DenoisingWorker
from omnitriton.stages.diffusion.patches import PATCH, to_latents, to_tokens
from omnitriton.stages.diffusion.validation import check_limits

MOST_PEOPLE = 2
LONGEST_VOICE = 32  # latents
NOISIEST = 0.999
AUDIO_VALUES = AUDIO_LATENTS * AUDIO_CHANNELS

Lacking = Literal["nothing", "text", "faces", "voices"]


class _Conditions(NamedTuple):
    """What stays the same in every step, on the device."""

    faces: Tensor  # tokens
    voices: Tensor
    video_angles: Tensor
    audio_angles: Tensor
    video_texts: list[Tensor]  # the prompt's, and the negative one's
    audio_texts: list[Tensor]


@dataclass(eq=False, kw_only=True)
class DreamRun(DenoisingRun):
    opening: DitRequest
    scheduler: Any
    grid: torch.Size  # of the video's tokens, with their channels
    tokens: Tensor  # [1, values] float32: the video's and then the sound's, which take the same steps
    guidance: dict[Lacking, tuple[float, float]]  # how far each branch pushes the video, and the sound, from itself
    conditions: _Conditions | None = None  # from its first step on

    def split(self) -> tuple[Tensor, Tensor]:
        return self.tokens[0, :-AUDIO_VALUES].view(self.grid), self.tokens[0, -AUDIO_VALUES:].view(AUDIO_LATENTS, -1)


class DreamDit(DenoisingWorker[DreamRun]):
    """Owns the DiTs and the runs in progress. The dit stage's engine thread runs it."""

    def __init__(self, family: DreamID, weights: Weights) -> None:
        super().__init__(family.settings, weights.device)
        self._config = family.config
        self.model = Transformer(weights, family.config)
        if self.device.is_cuda:
            self._warm_up()

    def make_runs(self, opening: DitRequest) -> list[DreamRun]:
        given = opening.parameters
        check_limits(given, self.settings, PATCH * VAE_SCALE)
        if not opening.noise or not opening.sound_noise or not given.num_inference_steps or not self._is_valid(opening):
            raise RequestError("in", "the message is not for this model")
        scheduler = UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=given.flow_shift or 1
        )
        steps = given.num_inference_steps
        scheduler.set_timesteps(steps, sigmas=np.linspace(np.float32(NOISIEST), 0, steps + 1)[:-1])
        scheduler.set_begin_index(0)
        video = _video_tokens(opening.noise)
        tokens = torch.cat([video.flatten(), to_tensor(opening.sound_noise).flatten()]).float()[None]
        guidance = _guidance(given)
        rows = (1 + len(guidance)) * video.shape[:-1].numel()
        return [
            DreamRun(
                rows,
                steps,
                (),
                opening=opening,
                scheduler=scheduler,
                grid=video.shape,
                tokens=tokens,
                guidance=guidance,
            )
        ]

    def advance(self, batch: list[DreamRun]) -> None:
        for run in batch:
            run.conditions = run.conditions or self._conditions(run)
            run.tokens = run.tokens.to(self.device.place)
        pairs = (pair for run in batch for pair in self._branches(run))
        with sdpa_kernel(ATTENTION, set_priority=True):
            if sum(run.rows for run in batch) > BUDGET:  # one at a time, which is as quick and takes less memory
                flows = iter([flow for pair in pairs for flow in self.model([pair])])
            else:
                flows = iter(self.model([*pairs]))
        guided = [_guided(run, flows) for run in batch]
        for run, flow in zip(batch, guided, strict=True):
            run.tokens = run.scheduler.step(flow, run.scheduler.timesteps[run.done], run.tokens).prev_sample
            run.done += 1

    def result(self, opening: DitRequest, runs: list[DreamRun]) -> VaeRequest | None:
        [run] = runs
        if run.done < run.steps:
            return None
        video, audio = run.split()
        latents = torch.stack([*map(to_latents, video)], 1)
        return VaeRequest(opening.parameters, to_array(latents), to_array(audio))

    def discard(self, run: DreamRun) -> None:
        run.conditions = None

    def _conditions(self, run: DreamRun) -> _Conditions:
        device = self.device
        head = self._config.dit.dim // self._config.dit.num_heads
        faces, *voices = run.opening.references
        prompt, for_video, for_audio = (to_tensor(each).to(device.place, device.dtype) for each in run.opening.prompts)
        return _Conditions(
            _video_tokens(faces).flatten(0, 2).to(device.place),
            torch.cat([*map(to_tensor, voices)]).to(device.place),
            positions.video_angles(head, len(voices), *run.grid[1:3]).to(device.place),
            positions.audio_angles(head, [each.shape[0] for each in voices]).to(device.place),
            [*map(self.model.video.context, (prompt, for_video))],
            [*map(self.model.audio.context, (prompt, for_audio))],
        )

    def _branches(self, run: DreamRun) -> Iterator[Pair]:
        """References that a branch lacks are zeros."""
        assert run.conditions
        faces, voices, video_angles, audio_angles, video_texts, audio_texts = run.conditions
        video, audio = run.split()
        time = float(run.scheduler.timesteps[run.done])
        for lacking in "nothing", *run.guidance:
            seen = torch.cat([video.flatten(0, 2), faces * (lacking != "faces")]).to(self.device.dtype)
            heard = torch.cat([audio, voices * (lacking != "voices")]).to(self.device.dtype)
            yield Pair(
                Side(self.model.video.embed(seen), video_angles, video_texts[lacking == "text"]),
                Side(self.model.audio.embed(heard), audio_angles, audio_texts[lacking == "text"]),
                time,
            )

    def _is_valid(self, opening: DitRequest) -> bool:
        """Anyone can call a stage."""
        given = opening.parameters
        plane = (given.height or 0) // VAE_SCALE, (given.width or 0) // VAE_SCALE
        voices = opening.references[1:]
        shapes = [each and each.shape for each in (opening.noise, opening.sound_noise, *opening.references[:1])]
        wanted = [(VIDEO_CHANNELS, times, *plane) for times in (VIDEO_LATENTS, len(voices))]
        return (
            shapes == [wanted[0], (AUDIO_LATENTS, AUDIO_CHANNELS), wanted[1]]
            and 1 <= len(voices) <= MOST_PEOPLE
            and all(each.shape[1:] == (AUDIO_CHANNELS,) and each.shape[0] <= LONGEST_VOICE for each in voices)
            and [each.shape[1:] for each in opening.prompts] == [(self._config.text_encoder.d_model,)] * 3
            and all(each.shape[0] <= TEXT_TOKENS for each in opening.prompts)
        )

    @torch.no_grad()
    def _warm_up(self) -> None:
        def ones(*shape: int) -> Array:
            return to_array(torch.ones(shape))

        request = DitRequest(
            DiffusionParameters(width=4 * VAE_SCALE, height=4 * VAE_SCALE, num_inference_steps=1),
            prompts=[ones(8, self._config.text_encoder.d_model)] * 3,
            noise=ones(VIDEO_CHANNELS, VIDEO_LATENTS, 4, 4),
            sound_noise=ones(AUDIO_LATENTS, AUDIO_CHANNELS),
            references=[ones(VIDEO_CHANNELS, 1, 4, 4), ones(31, AUDIO_CHANNELS)],
        )
        self.advance(self.make_runs(request))
        self.device.release_unused()


def _video_tokens(latents: Array) -> Tensor:
    """From [channels, times, rows, columns] to [times, rows, columns, channels of a token]."""
    return torch.stack([*map(to_tokens, to_tensor(latents).unbind(1))])


def _guidance(given: DiffusionParameters) -> dict[Lacking, tuple[float, float]]:
    """Only the branches that make a difference."""
    pushes: dict[Lacking, tuple[float, float]] = {
        "text": (max((given.guidance_scale or 0) - 1, 0), max((given.audio_guidance_scale or 0) - 1, 0)),
        "faces": (given.image_guidance_scale or 0, 0),
        "voices": (0, given.voice_guidance_scale or 0),
    }
    return {lacking: push for lacking, push in pushes.items() if any(push)}


def _guided(run: DreamRun, flows: Iterator[tuple[Tensor, Tensor]]) -> Tensor:
    """Takes its branches' flows, and gives one that is laid out as its `tokens`."""
    whole = next(flows)
    totals = [flow.clone() for flow in whole]
    for pushes in run.guidance.values():
        for total, with_all, without, push in zip(totals, whole, next(flows), pushes, strict=True):
            total.add_(with_all - without, alpha=push)
    video, audio = totals
    return torch.cat([video[: run.grid[:-1].numel()].flatten(), audio[:AUDIO_LATENTS].flatten()])[None]
