"""What the stages of a repository need of each card, and so how much of one a stage may take for its cache."""

from collections import defaultdict

import psutil
import torch

from omnitriton import lines
from omnitriton.engine import memory
from omnitriton.engine.memory import GIB, Need
from omnitriton.errors import SetupError
from omnitriton.layers import device
from omnitriton.layers.device import Device
from omnitriton.settings import Settings
from omnitriton.topology import LINE_OF, replica_name

STEP_TOKENS, PER_STEP_TOKEN = 1024, 1 << 17  # a larger step than the usual takes this many bytes more for each token


def stage_needs(settings: Settings) -> dict[str, Need]:
    """Of rank 0 of each stage, from the configs alone. The other ranks need no more."""
    known: dict[tuple[str, Settings], dict[str, Need]] = {}
    needs = {}
    for stage, line in LINE_OF.items():
        if (line, own := settings.of(stage)) not in known:
            known[line, own] = lines.family_of(stage, settings).needs(Device.open(own))
        if need := known[line, own].get(stage):
            extra = max(0, (own.max_num_batched_tokens or 0) - STEP_TOKENS) * PER_STEP_TOKEN * bool(need.per_position)
            needs[stage] = need._replace(fixed=need.fixed + extra)
    return needs


def loads(settings: Settings) -> dict[torch.device, list[tuple[str, str, Need]]]:
    """For each device, its processes: their stage, their name and their need."""
    found = defaultdict(list)
    for stage, need in stage_needs(settings).items():
        for replica in range(settings.copies(stage)):
            for rank, place in enumerate(device.places(settings.of(stage), replica)):
                found[place].append((stage, replica_name(stage, replica) + f" (rank {rank})" * bool(rank), need))
    return found


def cache_bytes(stage: str, settings: Settings) -> int:
    """The same for all its ranks and copies. It fails if one of their devices is too small."""
    if not (own := Device.open(settings.of(stage))).is_cuda:
        _check_host(stage, settings, own)
        return memory.HOST_CACHE
    shares = []
    for place, processes in loads(settings).items():
        if names := [name for of, name, _ in processes if of == stage]:
            needs, largest = {name: need for _, name, need in processes}, max(processes, key=lambda each: each[2])[0]
            shares.append(memory.cache_bytes(names[0], needs, device.cards()[place.index], settings.of(largest).ranks))
    return min(shares, default=memory.HOST_CACHE)  # a family may declare no needs


def _check_host(stage: str, settings: Settings, own: Device) -> None:
    need = lines.family_of(stage, settings).needs(own).get(stage, Need(0))
    wanted, total = need.fixed * settings.of(stage).ranks * settings.copies(stage), psutil.virtual_memory().total
    if wanted > total:
        raise SetupError(f"the {stage} needs {wanted / GIB:.1f} GiB of memory, and this machine has {total / GIB:.1f}")
