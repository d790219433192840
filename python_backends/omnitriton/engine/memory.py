"""Divides a card among stages that load at the same time, from their configs and never from what is free."""

from typing import NamedTuple

from omnitriton.errors import SetupError

GIB = 1 << 30
PER_PROCESS = GIB  # a CUDA context, library workspaces, graphs and a step's activations
SERVER = GIB  # tritonserver's own context and pools
HOST_CACHE = GIB  # for each stage that runs on a CPU
FEWEST_POSITIONS = 1024


class Need(NamedTuple):
    fixed: int  # bytes of weights, and of state that does not grow
    per_position: int = 0  # bytes of cache


def cache_bytes(stage: str, needs: dict[str, Need], card: int) -> int:
    """The stage's share of what is left. Shares are such that every cache holds the same number of positions."""
    left = card - SERVER - sum(need.fixed + PER_PROCESS for need in needs.values())
    positions = left // sum(need.per_position for need in needs.values())
    if positions < FEWEST_POSITIONS:
        each = ", ".join(f"{name} {(need.fixed + PER_PROCESS) / GIB:.1f}" for name, need in needs.items())
        raise SetupError(
            f"the card has {card / GIB:.1f} GiB, which leaves no room for caches: Triton needs {SERVER / GIB:.1f} GiB "
            f"and the stages need {each}"
        )
    return positions * needs[stage].per_position
