"""The dit stage. A prompt's keys and values are kept, so that a step computes only the pictures' rows."""

import math
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor

from omnitriton.distributed.ranks import RankGroup
from omnitriton.engine.diffusion_scheduler import DenoisingRun
from omnitriton.families.hunyuan_image import HunyuanImage, dense
from omnitriton.families.hunyuan_image.backbone import load_decoder, load_table
from omnitriton.families.hunyuan_image.config import Config
from omnitriton.families.hunyuan_image.patches import PatchesIn, PatchesOut
from omnitriton.families.hunyuan_image.shard import Shard, follow
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Array, DitRequest, VaeRequest
from omnitriton.protocol.parameters import DiffusionParameters
from omnitriton.stages.arrays import to_array, to_tensor
from omnitriton.stages.context import StageContext
from omnitriton.stages.diffusion.denoising import DenoisingWorker
from omnitriton.stages.diffusion.noise_schedule import shifted_sigmas


@dataclass(eq=False)
class _Request:
    """What its pictures share."""

    number: int
    opening: DitRequest
    branches: list[list[int]]
    places: np.ndarray  # of a picture's rows
    sigmas: Tensor  # [steps + 1]
    left: int  # pictures
    prefilled: bool = False


@dataclass(eq=False, kw_only=True)
class HunyuanRun(DenoisingRun):
    request: _Request
    latents: Tensor  # [channels, rows, columns], float32


class HunyuanDit(DenoisingWorker[HunyuanRun]):
    """Owns the patch layers, and the ranks that hold the backbone and prompts' caches. The engine thread runs it."""

    def __init__(self, context: StageContext[HunyuanImage]) -> None:
        family = context.family
        super().__init__(context.settings, context.open_device())
        weights = context.open_weights()
        config = family.config
        self._shift = family.defaults.flow_shift
        decoder = load_decoder(weights, config)
        self._table = load_table(weights, config)
        self._config = config
        self._in = PatchesIn(weights, config)
        self._out = PatchesOut(weights, config)
        follower_args = decoder.init_args if self.device.split.size > 1 else ()
        self._ranks = RankGroup(self.settings, Shard(decoder, config), follow, *follower_args)
        self._numbers = count()
        self._counts = {"handed_tokens": 0, "prompt_tokens": 0}
        if self.device.is_cuda:
            self._warm_up()

    def make_runs(self, opening: DitRequest) -> list[HunyuanRun]:
        if not opening.noise or not _is_valid(opening, self._config):
            raise RequestError("in", "the message is not for this model")
        given = opening.parameters
        noise = to_tensor(opening.noise).float()
        branches = [to_tensor(each).long().tolist() for each in opening.tokens]
        rows, columns = noise.shape[2:]
        steps = given.num_inference_steps or 1
        places = len(branches[0]) + dense.offsets(1 + rows * columns, [(1, rows, columns)])
        sigmas = shifted_sigmas(steps, given.flow_shift or self._shift)
        request = _Request(next(self._numbers), opening, branches, places, sigmas, len(noise))
        return [HunyuanRun(len(branches) * len(places), steps, (), request=request, latents=each) for each in noise]

    def advance(self, batch: list[HunyuanRun]) -> None:
        place = self.device.place
        keys = []
        places = []
        rows = []
        times = []
        for run in batch:
            request = run.request
            if not request.prefilled:
                self._prefill(request)
                if request.opening.cache:
                    request.opening.cache.clear()
                    self.jobs[run].port.acknowledge()
            run.latents = run.latents.to(place)
            branches = len(request.branches)
            times.append(1000 * request.sigmas[run.done, None].to(place))
            keys += [(request.number, branch) for branch in range(branches)]
            places += [request.places] * branches
            rows += [self._in(run.latents, times[-1])] * branches
        outputs = self._ranks.call("denoise", keys, places, torch.cat(rows)).split([run.rows for run in batch])
        stepped = [self._euler_step(*each) for each in zip(batch, outputs, times, strict=True)]
        for run, latents in zip(batch, stepped, strict=True):
            run.latents = latents
            run.done += 1

    def result(self, opening: DitRequest, runs: list[HunyuanRun]) -> VaeRequest | None:
        ended = all(run.done == run.steps for run in runs)
        return VaeRequest(opening.parameters, to_array(torch.stack([run.latents for run in runs]))) if ended else None

    def discard(self, run: HunyuanRun) -> None:
        run.request.left -= 1
        if not run.request.left:
            self._ranks.call("forget", run.request.number)

    def counters(self) -> dict[str, int]:
        return super().counters() | self._counts | {"ranks": self.device.split.size}

    def _prefill(self, request: _Request) -> None:
        """The prompt goes on from the cache that was handed over, and the negative one from where the two part."""
        media = request.opening.media
        first = (request.number, 0)
        cache = request.opening.cache
        handed = cache[0].shape[0] if cache else 0
        layers = [to_tensor(layer).to(self.device.place, self.device.dtype) for layer in cache]
        self._ranks.call("adopt", first, torch.stack(layers) if layers else None)
        self._counts["handed_tokens"] += handed
        for branch, ids in enumerate(request.branches):
            start = _shared_start(request.branches[0], ids) if branch else handed
            places = dense.positions(len(ids), media)[start:]
            parts = dense.stretches(start, len(ids), media)
            x = dense.embed(self._table, ids, media, start)
            self._ranks.call("extend", (request.number, branch), first, start, places, parts, x)
            self._counts["prompt_tokens"] += len(x)
        request.prefilled = True

    def _euler_step(self, run: HunyuanRun, output: Tensor, time: Tensor) -> Tensor:
        request = run.request
        flow, *negative = self._out(output.unflatten(0, (len(request.branches), -1)), time, run.latents.shape[1:])
        if negative:
            flow = negative[0].lerp(flow, request.opening.parameters.guidance_scale or 1)
        return run.latents + flow * float(request.sigmas[run.done + 1] - request.sigmas[run.done])

    def _warm_up(self) -> None:
        """Compiles the kernels."""
        scale = self._config.vae.ffactor_spatial
        channels = self._config.vae.latent_channels
        given = DiffusionParameters(width=32 * scale, height=32 * scale, num_inference_steps=1, guidance_scale=2)
        tokens = [to_array(torch.arange(64)), to_array(torch.arange(64).flip(0))]
        runs = self.make_runs(DitRequest(given, noise=to_array(torch.ones(1, channels, 32, 32)), tokens=tokens))
        self.advance(runs)
        self.discard(runs[0])
        self._counts = dict.fromkeys(self._counts, 0)
        self.device.release_unused()


def _shared_start(one: list[int], other: list[int]) -> int:
    """It leaves a row to compute."""
    return next((at for at, token in enumerate(one) if token != other[at]), len(one) - 1)


def _is_valid(opening: DitRequest, config: Config) -> bool:
    """Anyone can call a stage, and a bad index on the device would stop it."""
    given = opening.parameters
    scale = config.vae.ffactor_spatial
    end = 0
    length = _rows(opening.tokens)
    handed = _rows(opening.cache)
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
