"""Divides a GPU among stages that load at the same time, from their configs and never from what is free."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from omnitriton.protocol.errors import SetupError

GIB = 1 << 30
PER_PROCESS = GIB  # a CUDA context, library workspaces, graphs and a step's activations
SERVER = GIB  # tritonserver's own context and pools
HOST_CACHE = GIB  # for each stage that runs on a CPU
FEWEST_POSITIONS = 1024
STEP_TOKENS = 1024  # in a usual step on a GPU
IDLE_STEP_TOKENS = 4096  # in a thinker's step while no stream is playing
CACHED = 0.96  # of what is left. The rest is for stages that need a little more than they are reckoned to
FULLEST = 0.9  # of a GPU, with weights


class MemoryNeed(NamedTuple):
    fixed: int  # bytes of weights, and of state that does not grow
    per_position: int = 0  # bytes of cache


def spare(needs: Iterable[MemoryNeed], gpu_bytes: int) -> int:
    return gpu_bytes - SERVER - sum(need.fixed + PER_PROCESS for need in needs)


def unclaimed(needs: list[MemoryNeed], gpu_bytes: int) -> int:
    """By any stage, once the caches have their shares."""
    left = max(0, spare(needs, gpu_bytes))
    return left - int(left * CACHED) if any(need.per_position for need in needs) else left


def cache_bytes(stage: str, needs: dict[str, MemoryNeed], gpu_bytes: int, gpus: int = 1) -> int:
    """The stage's share of what is left. Shares are such that every cache holds the same number of positions.

    `needs` are of the processes on this GPU, and `gpus` is how many the largest of them is split over.
    """
    left = spare(needs.values(), gpu_bytes)
    per_position = sum(need.per_position for need in needs.values())
    if left < FEWEST_POSITIONS * per_position or left < 0:
        each = ", ".join(f"{name} {(need.fixed + PER_PROCESS) / GIB:.1f}" for name, need in needs.items())
        wanted = max(gpus + 1, math.ceil(gpus * (gpu_bytes - left) / (FULLEST * gpu_bytes)))
        if gpus > 1 or any(spare([need], gpu_bytes) < 0 for need in needs.values()):  # stages are split in halves
            wanted = 1 << (wanted - 1).bit_length()
        raise SetupError(
            f"the card has {gpu_bytes / GIB:.1f} GiB, which leaves no room for caches: "
            f"Triton needs {SERVER / GIB:.1f} GiB and the stages need {each}. "
            f"That takes {wanted} such cards or more: see devices and tensor_parallel_size"
        )
    return int(left * CACHED) // max(per_position, 1) * needs[stage].per_position
