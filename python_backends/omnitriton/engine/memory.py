"""Divides a card among stages that load at the same time, from their configs and never from what is free."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from omnitriton.errors import SetupError

GIB = 1 << 30
PER_PROCESS = GIB  # a CUDA context, library workspaces, graphs and a step's activations
SERVER = GIB  # tritonserver's own context and pools
HOST_CACHE = GIB  # for each stage that runs on a CPU
FEWEST_POSITIONS = 1024
FULLEST = 0.9  # of a card, with weights


class Need(NamedTuple):
    fixed: int  # bytes of weights, and of state that does not grow
    per_position: int = 0  # bytes of cache


def spare(needs: Iterable[Need], card: int) -> int:
    return card - SERVER - sum(need.fixed + PER_PROCESS for need in needs)


def cache_bytes(stage: str, needs: dict[str, Need], card: int, cards: int = 1) -> int:
    """The stage's share of what is left. Shares are such that every cache holds the same number of positions.

    `needs` are of the processes on this card, and `cards` is how many the largest of them is split over.
    """
    left, per_position = spare(needs.values(), card), sum(need.per_position for need in needs.values())
    if left < FEWEST_POSITIONS * per_position or left < 0:
        each = ", ".join(f"{name} {(need.fixed + PER_PROCESS) / GIB:.1f}" for name, need in needs.items())
        wanted = max(cards + 1, math.ceil(cards * (card - left) / (FULLEST * card)))
        if cards > 1 or any(spare([need], card) < 0 for need in needs.values()):  # stages are split in halves
            wanted = 1 << (wanted - 1).bit_length()
        raise SetupError(
            f"the card has {card / GIB:.1f} GiB, which leaves no room for caches: Triton needs {SERVER / GIB:.1f} GiB "
            f"and the stages need {each}. That takes {wanted} such cards or more: see devices and tensor_parallel_size"
        )
    return left // max(per_position, 1) * needs[stage].per_position
