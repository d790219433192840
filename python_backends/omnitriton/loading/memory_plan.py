"""What the stages of a repository need of each GPU, and so how much of one a stage may take for its cache."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from omnitriton.loading import memory
from omnitriton.loading.memory import GIB, IDLE_STEP_TOKENS, STEP_TOKENS, MemoryNeed
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.lazy import lazy
from omnitriton.protocol.settings import Settings
from omnitriton.protocol.topology import SETTING_OF, replica_name

devices = lazy("omnitriton.ops.device")
psutil = lazy("psutil")

PER_STEP_TOKEN = 1 << 17  # a larger step than the usual takes this many bytes more for each token

NeedOn = Callable[[Any], MemoryNeed]  # from a `Device`


class MemoryPlan:
    """Owns each stage's need, once it is known. The thread that loads a stage uses it.

    Stages load at the same time, so each process works out the same plan from the settings and the configs.
    """

    def __init__(self, settings: Settings, declared: Callable[[str], NeedOn | None]) -> None:
        """`declared` asks a stage's family. It gives None for a stage that is not on a device."""
        self._settings = settings
        self._declared = declared
        self._needs: dict[str, MemoryNeed | None] = {}

    def need(self, stage: str) -> MemoryNeed | None:
        """Of its rank 0. The other ranks need no more."""
        if stage not in self._needs:
            declared = self._declared(stage)
            self._needs[stage] = declared(self._device(stage)) if declared else None
        return self._needs[stage]

    def needs(self) -> dict[str, MemoryNeed]:
        """On a GPU, with room for each stage's largest step."""
        needs = {}
        for stage in SETTING_OF:
            if need := self.need(stage):
                usual = IDLE_STEP_TOKENS if stage == "thinker" else STEP_TOKENS
                largest = self._settings.of(stage).max_num_batched_tokens or usual
                extra = max(0, largest - STEP_TOKENS) * PER_STEP_TOKEN * bool(need.per_position)
                needs[stage] = need._replace(fixed=need.fixed + extra)
        return needs

    def reserve(self, stage: str) -> int:
        """`cache_bytes`, for a stage that is about to load. Only those with a cache or a DiT check the whole plan."""
        need = self.need(stage)
        holds_dit = stage == "dit" and not self._settings.enable_cpu_offload
        return self.cache_bytes(stage) if need and (need.per_position or holds_dit) else memory.HOST_CACHE

    def cache_bytes(self, stage: str) -> int:
        """The same for all its ranks and replicas. It fails if one of their devices is too small."""
        if not self._device(stage).is_cuda:
            self._check_host(stage)
            return memory.HOST_CACHE
        shares = []
        for place, processes in self._processes().items():
            if names := [name for of, name, _ in processes if of == stage]:
                needs = {name: need for _, name, need in processes}
                largest, _, _ = max(processes, key=lambda each: each[2])
                ranks = self._settings.of(largest).ranks
                shares.append(memory.cache_bytes(names[0], needs, devices.gpu_sizes()[place.index], ranks))
        return min(shares, default=memory.HOST_CACHE)

    def allowance(self, stage: str) -> int | None:
        """What a stage with no cache may take of its card for a moment: its need, and all that no other stage has."""
        need = self.need(stage)
        if not need or not self._device(stage).is_cuda:
            return None
        unclaimed = [
            memory.unclaimed([each for _, _, each in processes], devices.gpu_sizes()[place.index])
            for place, processes in self._processes().items()
            if any(of == stage for of, _, _ in processes)
        ]
        return need.fixed + min(unclaimed)

    def cache_positions(self, stage: str) -> int:
        need = self.need(stage)
        assert need
        return self.cache_bytes(stage) // need.per_position

    def _device(self, stage: str) -> Any:
        return devices.Device.open(self._settings.of(stage))

    def _processes(self) -> dict[Any, list[tuple[str, str, MemoryNeed]]]:
        """For each device: their stage, their name and their need."""
        found = defaultdict(list)
        for stage, need in self.needs().items():
            for replica in range(self._settings.copies(stage)):
                for rank, place in enumerate(devices.places(self._settings.of(stage), replica)):
                    found[place].append((stage, replica_name(stage, replica) + f" (rank {rank})" * bool(rank), need))
        return found

    def _check_host(self, stage: str) -> None:
        processes = self._settings.of(stage).ranks * self._settings.copies(stage)
        wanted = (self.need(stage) or MemoryNeed(0)).fixed * processes
        total = psutil.virtual_memory().total
        if wanted > total:
            raise SetupError(
                f"the {stage} needs {wanted / GIB:.1f} GiB of memory, and this machine has {total / GIB:.1f}"
            )
