"""Where the stages go on a machine with several cards, when the operator has not said."""

import multiprocessing
from collections.abc import Collection
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from omnitriton import lines
from omnitriton.engine import memory
from omnitriton.engine.memory import Need
from omnitriton.launch.choosing import gpu_count, with_stages
from omnitriton.settings import Settings
from omnitriton.topology import LINE_OF

Plan = dict[str, dict[str, Any]]

ROOMY = 8192  # positions that each cache should hold at least


def placed(chosen: Settings) -> Settings:
    said = chosen.device != "auto" or any(chosen.of(stage).devices or chosen.copies(stage) > 1 for stage in LINE_OF)
    if said or gpu_count() < 2:
        return chosen
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:  # the launcher imports no torch
        found = apart.submit(_survey, chosen).result()
    each = chosen.by_stage
    return with_stages(chosen, each | {stage: each.get(stage, {}) | own for stage, own in found.items()})


def describe(chosen: Settings) -> list[str]:
    found = []
    for stage in LINE_OF:
        if (own := chosen.of(stage)).devices and getattr(chosen, LINE_OF[stage]):
            counts = [f"{n} {what}" for n, what in ((own.num_replicas, "replicas"), (own.ranks, "ranks")) if n > 1]
            found.append(f"  {stage:9}GPU {own.devices}{''.join(f', {count}' for count in counts)}")
    return found


def _survey(chosen: Settings) -> Plan:
    from omnitriton import cards
    from omnitriton.layers import device

    if len(sizes := device.cards()) < 2:
        return {}
    needs = cards.stage_needs(chosen)
    drawing = getattr(lines.family_of("ar", chosen), "split_stages", ())
    splittable = [stage for stage, need in needs.items() if need.per_position or stage in drawing]
    return plan(needs, {stage: chosen.of(stage).ranks for stage in needs}, splittable, sizes)


def plan(needs: dict[str, Need], ranks: dict[str, int], splittable: Collection[str], cards: list[int]) -> Plan:
    """If one card holds everything, each card gets a replica. If not, the largest stage first takes the emptiest
    card, and one that is too large for it is split over the fewest that hold it. `needs` are of one rank.
    """
    if all(count == 1 for count in ranks.values()) and _fits([*needs.values()], min(cards)):
        every = ",".join(map(str, range(len(cards))))
        return {stage: {"devices": every, "num_replicas": len(cards)} for stage in needs}
    held: list[list[Need]] = [[] for _ in cards]
    found: Plan = {}
    for stage in sorted(needs, key=lambda stage: -needs[stage].fixed):
        emptiest = sorted(range(len(cards)), key=lambda card: -memory.spare(held[card], cards[card]))
        size, need = ranks[stage], needs[stage]
        while stage in splittable and ranks[stage] == 1 and 2 * size <= len(cards):
            if _fits([*held[emptiest[size - 1]], need], cards[emptiest[size - 1]]):
                break
            size, need = 2 * size, Need(need.fixed // 2, need.per_position // 2)
        for card in emptiest[:size]:
            held[card].append(need)
        found[stage] = {"devices": ",".join(map(str, sorted(emptiest[:size])))}
        found[stage] |= {"tensor_parallel_size": size} if size != ranks[stage] else {}
    return found


def _fits(needs: list[Need], card: int) -> bool:
    return memory.spare(needs, card) >= ROOMY * sum(need.per_position for need in needs)
