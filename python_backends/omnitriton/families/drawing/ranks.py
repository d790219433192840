"""A dit stage of several ranks. Rank 0 has the requests, and the others only help with the DiT's passes."""

import logging
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from omnitriton.errors import SetupError
from omnitriton.families import drawing
from omnitriton.families.drawing.checks import refuse
from omnitriton.families.drawing.parts import Parts
from omnitriton.layers.device import Device
from omnitriton.layers.ranks import Team
from omnitriton.settings import Settings

logger = logging.getLogger(__name__)


def check_ranks(settings: Settings, heads: int) -> None:
    if heads % settings.ulysses_degree:
        sizes = ", ".join(str(size) for size in range(1, heads + 1) if heads % size == 0)
        raise SetupError(f"ulysses_degree: {settings.ulysses_degree} does not divide the {heads} heads; use {sizes}")
    if settings.ranks > 1 and settings.cache_backend != "none":
        raise SetupError("cache_backend: ranks would skip different steps, so set it to none or use one rank")


def check_tokens(tokens: int, settings: Settings) -> None:
    if tokens < (ranks := settings.ulysses_degree) > 1:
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


class Ranks:
    """Calls a method of every rank's share. A share has `join`, which is called once all the ranks have met."""

    def __init__(self, parts: Parts, share: Any, make: Callable[[Parts], Any]) -> None:
        """`make` gives each other rank its share, and must be picklable."""
        self._share, self._place, settings = share, parts.device.place, parts.settings
        self._team = Team(settings, _Follower, settings, make) if settings.ranks > 1 else None
        if self._team:
            self.call("join")

    def run(self, method: str, *arguments: Any) -> Any:
        """As `call`, for a method that gives None after a failed `attempt`."""
        if (result := self.call(method, *arguments)) is None:
            raise RuntimeError("a rank could not take the step, and the server's log says why")
        return result

    def call(self, method: str, *arguments: Any) -> Any:
        """Tensors in `arguments`, at any depth, go from device to device."""
        if not self._team:
            return getattr(self._share, method)(*arguments)
        try:
            self._team.tell("obey", method, tree_map_only(Tensor, lambda each: each.to("meta"), arguments))
            tree_map_only(Tensor, lambda each: dist.broadcast(each.to(self._place).contiguous(), 0), arguments)
            return getattr(self._share, method)(*arguments)
        except Exception:
            logger.exception("rank 0 left the others in the middle of an exchange, so the stage stops")
            os._exit(1)


class _Follower:
    def __init__(self, device: Device, settings: Settings, make: Callable[[Parts], Any]) -> None:
        self._device, self._share = device, make(drawing.load(settings).open_parts(device))
        device.release_unused()

    @torch.no_grad()
    def obey(self, method: str, outlines: tuple[Any, ...]) -> None:
        getattr(self._share, method)(*tree_map_only(Tensor, self._receive, outlines))

    def _receive(self, outline: Tensor) -> Tensor:
        dist.broadcast(tensor := self._device.empty(*outline.shape, dtype=outline.dtype), 0)
        return tensor
