"""Where the stages go on a machine with several GPUs, when the operator has not said."""

import multiprocessing
from collections.abc import Callable, Collection
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from omnitriton.families import registry
from omnitriton.launch.configuration import gpu_count, with_stages
from omnitriton.loading import memory
from omnitriton.loading.memory import MemoryNeed
from omnitriton.protocol.lazy import lazy
from omnitriton.protocol.settings import Settings
from omnitriton.protocol.topology import SETTING_OF

device = lazy("omnitriton.ops.device")

T = TypeVar("T")
Plan = dict[str, dict[str, Any]]


def placed(chosen: Settings) -> Settings:
    given = chosen.device != "auto" or any(chosen.of(stage).devices or chosen.copies(stage) > 1 for stage in SETTING_OF)
    if given or gpu_count() < 2:
        return chosen
    found = _apart(_plan_for_gpus, chosen)
    each = chosen.by_stage
    return with_stages(chosen, each | {stage: each.get(stage, {}) | own for stage, own in found.items()})


def check_cards(chosen: Settings) -> None:
    """Before any weights are downloaded. Under `gpu_memory`, the stages must also fit."""
    if chosen.device != "cpu" and gpu_count():
        _apart(_check_cards, chosen)


def _check_cards(chosen: Settings) -> None:
    for stage, setting in SETTING_OF.items():
        for replica in range(chosen.copies(stage)) if getattr(chosen, setting) else ():
            for place in device.places(chosen.of(stage), replica):
                if place.type == "cuda":
                    device.check_card(place)
    if chosen.gpu_memory:
        memory_plan = registry.memory_plan(registry.fitted(chosen))
        for stage in memory_plan.needs():
            memory_plan.reserve(stage)


def _apart(function: Callable[[Settings], T], chosen: Settings) -> T:
    """The launcher imports no torch."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, chosen).result()


def describe(chosen: Settings) -> list[str]:
    found = []
    for stage in SETTING_OF:
        own = chosen.of(stage)
        if own.devices and getattr(chosen, SETTING_OF[stage]):
            counts = [f"{n} {what}" for n, what in ((own.num_replicas, "replicas"), (own.ranks, "ranks")) if n > 1]
            found.append(f"  {stage:9}GPU {own.devices}{''.join(f', {count}' for count in counts)}")
    return found


def _plan_for_gpus(chosen: Settings) -> Plan:
    sizes = [min(size, chosen.gpu_bytes or size) for size in device.gpu_sizes()]
    if len(sizes) < 2:
        return {}
    needs = registry.memory_plan(chosen).needs()
    image_stages = registry.family_of("ar", chosen).split_stages
    decoders = [stage for stage, need in needs.items() if need.per_position and SETTING_OF[stage] == "model"]
    splittable = [*decoders, *image_stages]
    return plan(needs, {stage: chosen.of(stage).ranks for stage in needs}, splittable, sizes)


def plan(needs: dict[str, MemoryNeed], ranks: dict[str, int], splittable: Collection[str], gpus: list[int]) -> Plan:
    """If one GPU holds everything, each GPU gets a replica. If not, the largest stage first takes the emptiest
    GPU, and one that is too large for it is split over the fewest that hold it. `needs` are of one rank.
    """
    if all(count == 1 for count in ranks.values()) and _fits([*needs.values()], min(gpus)):
        every = ",".join(map(str, range(len(gpus))))
        return {stage: {"devices": every, "num_replicas": len(gpus)} for stage in needs}
    held: list[list[MemoryNeed]] = [[] for _ in gpus]
    found: Plan = {}
    for stage in sorted(needs, key=lambda stage: -needs[stage].fixed - memory.shared_bytes([needs[stage]])):
        emptiest = sorted(range(len(gpus)), key=lambda gpu: -memory.spare([*held[gpu], needs[stage]], gpus[gpu]))
        size = ranks[stage]
        need = needs[stage]
        while stage in splittable and ranks[stage] == 1 and 2 * size <= len(gpus):
            if _fits([*held[emptiest[size - 1]], need], gpus[emptiest[size - 1]]):
                break
            size *= 2
            need = need._replace(fixed=need.fixed // 2, per_position=need.per_position // 2)
        for gpu in emptiest[:size]:
            held[gpu].append(need)
        found[stage] = {"devices": ",".join(map(str, sorted(emptiest[:size])))}
        found[stage] |= {"tensor_parallel_size": size} if size != ranks[stage] else {}
    return found


def _fits(needs: list[MemoryNeed], gpu_bytes: int) -> bool:
    return memory.fits(needs, gpu_bytes, memory.ROOMY_POSITIONS)
