"""Divides a GPU among stages that load at the same time, from their configs and never from what is free."""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from omnitriton.protocol.errors import SetupError

MIB = 1 << 20
GIB = 1 << 30
CONTEXT = 820 * MIB  # that the driver holds for each process, besides its tensors
WORKING = 256 * MIB  # of a stage that does not say
PER_STEP_TOKEN = 1 << 17  # likewise
SERVER = 600 * MIB  # tritonserver's own context and pools
HEADROOM = 512 * MIB  # of a whole card, which is never planned for
HOST_CACHE = GIB  # for each stage that runs on a CPU
FEWEST_POSITIONS = 1024
ROOMY_POSITIONS = 8192  # that each cache should hold, where there is a choice
STEP_TOKENS = 1024  # in a usual step on a GPU
IDLE_STEP_TOKENS = 4096  # in a thinker's step while no stream is playing
CACHED = 0.96  # of what is left. The rest is for stages that need a little more than they are reckoned to
STREAMING_SLOTS = 2  # on a card, for the blocks that are copied from the host in turn
FULLEST = 0.9  # of a GPU, with weights


class SharedNeed(NamedTuple):
    """Weights that a card holds once, however many of its processes need them."""

    name: str
    size: int


class MemoryNeed(NamedTuple):
    """In bytes."""

    fixed: int  # of weights, and of state that does not grow
    per_position: int = 0  # of cache
    working: int = WORKING  # of activations, graphs and libraries' workspaces, in a usual step
    per_step_token: int = PER_STEP_TOKEN  # more, for each token by which its largest step exceeds that
    streamed: int = 0  # of weights that wait on the host, unless the card has room to spare
    shared: tuple[SharedNeed, ...] = ()

    @property
    def total(self) -> int:
        """Of its process, without the cache and the shared weights."""
        return self.fixed + self.working + CONTEXT


def shared_bytes(needs: Iterable[MemoryNeed]) -> int:
    return sum(part.size for part in {part for need in needs for part in need.shared})


def spare(needs: Collection[MemoryNeed], gpu_bytes: int) -> int:
    return gpu_bytes - SERVER - shared_bytes(needs) - sum(need.total for need in needs)


def fits(needs: list[MemoryNeed], gpu_bytes: int, positions: int = FEWEST_POSITIONS) -> bool:
    return spare(needs, gpu_bytes) >= positions * sum(need.per_position for need in needs)


def resident_bytes(needs: list[MemoryNeed], gpu_bytes: int) -> int:
    """Of each process's `streamed` weights, what can stay on the card. Caches come first."""
    streamed = [need.streamed for need in needs if need.streamed]
    room = int(_beside_caches(needs, gpu_bytes) * CACHED)
    return min(*streamed, room // len(streamed)) if streamed else 0


def unclaimed(needs: list[MemoryNeed], gpu_bytes: int) -> int:
    """By any stage, once the caches and the streamed weights have their shares."""
    streaming = sum(bool(need.streamed) for need in needs)
    return _beside_caches(needs, gpu_bytes) - streaming * resident_bytes(needs, gpu_bytes)


def _beside_caches(needs: list[MemoryNeed], gpu_bytes: int) -> int:
    left = max(0, spare(needs, gpu_bytes))
    return left - int(left * CACHED) if any(need.per_position for need in needs) else left


def cache_bytes(stage: str, needs: dict[str, MemoryNeed], gpu_bytes: int, gpus: int = 1, limited: bool = False) -> int:
    """The stage's share of what is left. Shares are such that every cache holds the same number of positions.

    `needs` are of the processes on this GPU, and `gpus` is how many the largest of them is split over.
    """
    left = spare(needs.values(), gpu_bytes)
    if not fits([*needs.values()], gpu_bytes):
        each = ", ".join(f"{name} {need.total / GIB:.1f}" for name, need in needs.items())
        if shared := shared_bytes(needs.values()):
            each += f", and {shared / GIB:.1f} for the weights that they share"
        wanted = max(gpus + 1, math.ceil(gpus * (gpu_bytes - left) / (FULLEST * gpu_bytes)))
        if gpus > 1 or any(spare([need], gpu_bytes) < 0 for need in needs.values()):  # stages are split in halves
            wanted = 1 << (wanted - 1).bit_length()
        raise SetupError(
            f"{'gpu_memory allows' if limited else 'the card has'} {gpu_bytes / GIB:.1f} GiB, which leaves no room "
            f"for caches: Triton needs {SERVER / GIB:.1f} GiB and the stages need {each}. "
            f"That takes {wanted} such cards or more: see devices and tensor_parallel_size. "
            "`omnitriton plan` says what would fit one"
        )
    per_position = sum(need.per_position for need in needs.values())
    return int(left * CACHED) // max(per_position, 1) * needs[stage].per_position
