"""The dit stage. A prompt's keys and values are kept, so that a step computes only the pictures' rows."""

import math
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from omnitriton import cards
from omnitriton.engine.steps import Run
from omnitriton.errors import RequestError
from omnitriton.families.arrays import to_array, to_tensor
from omnitriton.families.drawing.denoising import DenoisingWorker
from omnitriton.families.hunyuan_image import dense
from omnitriton.families.hunyuan_image.backbone import load_decoder, load_table
from omnitriton.families.hunyuan_image.config import Config
from omnitriton.families.hunyuan_image.patches import PatchesIn, PatchesOut
from omnitriton.families.hunyuan_image.shard import Shard, follow
from omnitriton.layers.ranks import Team
from omnitriton.messages import Array, Denoising, Rendering
from omnitriton.parameters import DrawParameters

if TYPE_CHECKING:
    from omnitriton.families.hunyuan_image import HunyuanImage


@dataclass(eq=False)
class _Request:
    """What its pictures share."""

    number: int
    opening: Denoising
    branches: list[list[int]]
    places: np.ndarray  # of a picture's rows
    sigmas: Tensor  # [steps + 1]
    left: int  # pictures
    begun: bool = False


@dataclass(eq=False, kw_only=True)
class Painting(Run):
    request: _Request
    latents: Tensor  # [channels, rows, columns], float32


class Painter(DenoisingWorker[Painting]):
    def __init__(self, family: "HunyuanImage") -> None:
        super().__init__(family.open_parts())
        cards.cache_bytes("dit", self.settings)  # fails if the cards are too few
        weights, config, self._shift = family.open_weights(), family.config, family.defaults.flow_shift
        decoder, self._table, self._config = load_decoder(weights, config), load_table(weights, config), config
        self._in, self._out, self._shard = (
            PatchesIn(weights, config),
            PatchesOut(weights, config),
            Shard(decoder, config),
        )
        self._team = Team(self.settings, follow, *decoder.recipe) if self.device.split.size > 1 else None
        self._lost: Exception | None = None
        self._numbers, self._counts = count(), {"handed_tokens": 0, "prompt_tokens": 0}
        if self.device.is_cuda:
            self._rehearse()

    def make_runs(self, opening: Denoising) -> list[Painting]:
        if not opening.noise or not _is_sound(opening, self._config):
            raise RequestError("in", "the message is not for this model")
        given, noise = opening.parameters, to_tensor(opening.noise).float()
        branches = [to_tensor(each).long().tolist() for each in opening.tokens]
        rows, columns, steps = *noise.shape[2:], given.num_inference_steps or 1
        places = len(branches[0]) + dense.offsets(1 + rows * columns, [(1, rows, columns)])
        even = torch.linspace(1, 0, steps + 1)
        sigmas = self._shift * even / (1 + (self._shift - 1) * even)
        request = _Request(next(self._numbers), opening, branches, places, sigmas, len(noise))
        return [Painting(len(branches) * len(places), steps, (), request=request, latents=each) for each in noise]

    def advance(self, batch: list[Painting]) -> None:
        place, keys, places, rows, times = self.device.place, [], [], [], []
        for run in batch:
            if not (request := run.request).begun:
                self._begin(request)
                if request.opening.cache:
                    request.opening.cache.clear()
                    self.jobs[run].port.acknowledge()
            run.latents, branches = run.latents.to(place), len(request.branches)
            times.append(1000 * request.sigmas[run.done, None].to(place))
            keys += [(request.number, branch) for branch in range(branches)]
            places += [request.places] * branches
            rows += [self._in(run.latents, times[-1])] * branches
        outputs = self._everywhere("paint", keys, places, x=torch.cat(rows)).split([run.rows for run in batch])
        moved = [self._moved(*each) for each in zip(batch, outputs, times, strict=True)]
        for run, latents in zip(batch, moved, strict=True):
            run.latents, run.done = latents, run.done + 1

    def result(self, opening: Denoising, runs: list[Painting]) -> Rendering | None:
        ended = all(run.done == run.steps for run in runs)
        return Rendering(opening.parameters, to_array(torch.stack([run.latents for run in runs]))) if ended else None

    def discard(self, run: Painting) -> None:
        run.request.left -= 1
        if not run.request.left:
            self._everywhere("forget", run.request.number)

    def step(self) -> bool:
        busy = super().step()
        if self._lost:
            raise self._lost
        return busy

    def counters(self) -> dict[str, int]:
        return super().counters() | self._counts | {"ranks": self.device.split.size}

    def _everywhere(self, method: str, *arguments: Any, x: Tensor | None = None) -> Any:
        """A failure would leave the other ranks waiting in a collective, so with them it stops the stage."""
        if self._lost:
            raise self._lost
        try:
            if self._team:
                self._team.tell(method, *arguments)
            return getattr(self._shard, method)(*arguments, x)
        except Exception as error:
            self._lost = error if self._team else None
            raise

    def _begin(self, request: _Request) -> None:
        """The prompt goes on from the cache that was handed over, and the negative one from where the two part."""
        media, first, cache = request.opening.media, (request.number, 0), request.opening.cache
        handed = cache[0].shape[0] if cache else 0
        layers = [to_tensor(layer).to(self.device.place, self.device.dtype) for layer in cache]
        self._everywhere("adopt", first, handed, x=torch.stack(layers) if layers else None)
        self._counts["handed_tokens"] += handed
        for branch, ids in enumerate(request.branches):
            start = _shared_start(request.branches[0], ids) if branch else handed
            places, parts = dense.positions(len(ids), media)[start:], dense.stretches(start, len(ids), media)
            x = dense.embed(self._table, ids, media, start)
            self._everywhere("extend", (request.number, branch), first, start, places, parts, x=x)
            self._counts["prompt_tokens"] += len(x)
        request.begun = True

    def _moved(self, run: Painting, output: Tensor, time: Tensor) -> Tensor:
        """One Euler step."""
        request = run.request
        flow, *negative = self._out(output.unflatten(0, (len(request.branches), -1)), time, run.latents.shape[1:])
        if negative:
            flow = negative[0].lerp(flow, request.opening.parameters.guidance_scale or 1)
        return run.latents + flow * float(request.sigmas[run.done + 1] - request.sigmas[run.done])

    def _rehearse(self) -> None:
        """Compiles the kernels."""
        scale, channels = self._config.vae.ffactor_spatial, self._config.vae.latent_channels
        given = DrawParameters(width=32 * scale, height=32 * scale, num_inference_steps=1, guidance_scale=2)
        tokens = [to_array(torch.arange(64)), to_array(torch.arange(64).flip(0))]
        runs = self.make_runs(Denoising(given, noise=to_array(torch.ones(1, channels, 32, 32)), tokens=tokens))
        self.advance(runs)
        self.discard(runs[0])
        self._counts = dict.fromkeys(self._counts, 0)
        self.device.release_unused()


def _shared_start(one: list[int], other: list[int]) -> int:
    """It leaves a row to compute."""
    return next((at for at, token in enumerate(one) if token != other[at]), len(one) - 1)


def _is_sound(opening: Denoising, config: Config) -> bool:
    """Anyone can call a stage, and a bad index on the device would stop it."""
    given, scale, end = opening.parameters, config.vae.ffactor_spatial, 0
    length, handed = _rows(opening.tokens), _rows(opening.cache)
    grid = given.n, config.vae.latent_channels, (given.height or 0) // scale, (given.width or 0) // scale
    shapes = [(opening.noise, grid), *((each, (length,)) for each in opening.tokens)]
    shapes += [(each, (handed, 2, config.num_key_value_heads, config.head_dim)) for each in opening.cache]
    for each in opening.media:
        rows = _rows([each.vectors])
        if not end <= each.start < length - rows or each.offsets.dtype != "float32":
            return False
        shapes += [(each.vectors, (rows, 1, config.hidden_size)), (each.offsets, (rows, 3))]
        end = each.start + rows
    return (
        len(opening.tokens) <= 2
        and len(opening.cache) in (0, config.num_hidden_layers)
        and handed < length <= config.max_position_embeddings + 1
        and all(array and _holds(array, shape) for array, shape in shapes)
        and all(0 <= token < config.vocab_size for each in opening.tokens for token in to_tensor(each).tolist())
    )


def _rows(arrays: list[Array]) -> int:
    return arrays[0].shape[0] if arrays and arrays[0].shape else 0


def _holds(array: Array, shape: tuple[int, ...]) -> bool:
    return array.shape == shape and 0 < math.prod(shape) * getattr(torch, array.dtype).itemsize == len(array.data)
