"""A dit stage of several ranks. Rank 0 has the requests, and the others only help with the DiT's passes."""

import logging
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from omnitriton.distributed.ranks import RankGroup
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.ops.device import Device
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.settings import Settings
from omnitriton.stages.diffusion.components import Components
from omnitriton.stages.diffusion.validation import refuse

logger = logging.getLogger(__name__)


def check_ranks(settings: Settings, heads: int) -> None:
    if heads % settings.ulysses_degree:
        sizes = ", ".join(str(size) for size in range(1, heads + 1) if heads % size == 0)
        raise SetupError(f"ulysses_degree: {settings.ulysses_degree} does not divide the {heads} heads; use {sizes}")
    if settings.ranks > 1 and settings.cache_backend != "none":
        raise SetupError("cache_backend: ranks would skip different steps, so set it to none or use one rank")


def check_tokens(tokens: int, settings: Settings) -> None:
    ranks = settings.ulysses_degree
    if ranks > 1 and tokens < ranks:
        raise refuse("width", f"the picture is too small to divide among {ranks} ranks: ask for a larger size")


def attempt(work: Callable[[], None], settings: Settings, place: torch.device) -> bool:
    """Every rank does its part of a pass. False if any failed, such as for lack of memory, and all can go on."""
    failures = torch.zeros(1, device=place)
    try:
        work()
    except Exception:
        if settings.ulysses_degree > 1:  # the others are waiting for its rows
            raise
        logger.exception("rank %d failed in a step", dist.get_rank())
        failures += 1
    dist.all_reduce(failures)
    return not failures.item()


def start_ranks(components: Components, shard: Any, make: Callable[[Components], Any]) -> RankGroup:
    """`make` gives each other rank its shard, and must be picklable. A shard's `join` is called once all have met."""
    ranks = RankGroup(components.settings, shard, _follow, components.checkpoint, components.settings, make)
    if ranks.size > 1:
        ranks.call("join")
    return ranks


def step_ranks(ranks: RankGroup, method: str, *arguments: Any) -> Any:
    """For a method that gives None after a failed `attempt`."""
    if (result := ranks.call(method, *arguments)) is None:
        raise RuntimeError("a rank could not take the step, and the server's log says why")
    return result


def _follow(device: Device, checkpoint: Checkpoint, settings: Settings, make: Callable[[Components], Any]) -> Any:
    return make(Components(checkpoint, settings, device))
