"""What the stages of a repository need of each GPU, and so how much of one a stage may take for its cache."""

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from omnitriton.loading import memory
from omnitriton.loading.memory import GIB, IDLE_STEP_TOKENS, ROOMY_POSITIONS, STEP_TOKENS, MemoryNeed
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.lazy import lazy
from omnitriton.protocol.settings import Settings
from omnitriton.protocol.topology import SETTING_OF, replica_name

devices = lazy("omnitriton.ops.device")
psutil = lazy("psutil")
logger = logging.getLogger(__name__)

NeedOn = Callable[[Any], MemoryNeed]  # from a `Device`


class Economy(NamedTuple):
    """What is given up under `gpu_memory`, if the stages do not fit with that many positions in each cache."""

    setting: str  # it is only for a server with that checkpoint
    positions: int
    changes: dict[str, Any]


ECONOMIES = (
    Economy("image_model", ROOMY_POSITIONS, {"vae_use_tiling": True}),
    Economy("model", ROOMY_POSITIONS, {"max_num_seqs": 32}),
    Economy("image_model", ROOMY_POSITIONS, {"enable_cpu_offload": True}),
    Economy("model", ROOMY_POSITIONS // 2, {"max_num_seqs": 16, "max_num_batched_tokens": STEP_TOKENS}),
    Economy("model", ROOMY_POSITIONS // 2, {"max_model_len": ROOMY_POSITIONS // 2}),
)


class Process(NamedTuple):
    stage: str
    name: str  # with its replica and its rank
    need: MemoryNeed


class Card(NamedTuple):
    number: int
    size: int  # the bytes that we may use
    processes: list[Process]

    @property
    def needs(self) -> list[MemoryNeed]:
        return [process.need for process in self.processes]


class MemoryPlan:
    """Owns each stage's need, once it is known. The thread that loads a stage uses it.

    Stages load at the same time, so each process works out the same plan from the settings and the configs.
    """

    def __init__(self, settings: Settings, declared: Callable[[str], NeedOn | None], assumed: bool = False) -> None:
        """`declared` asks a stage's family. It gives None for a stage that is not on a device.

        With `assumed`, the machine is not asked: it is taken to have enough GPUs of the size of `gpu_memory`.
        """
        self._settings = settings
        self._declared = declared
        self._assumed = assumed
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
                extra = max(0, largest - STEP_TOKENS) * need.per_step_token * bool(need.per_position)
                needs[stage] = need._replace(working=need.working + extra)
        return needs

    def cards(self, stage: str | None = None) -> list[Card]:
        """The GPUs that have a process of that stage, or of any."""
        found = defaultdict(list)
        for own, need in self.needs().items():
            for replica in range(self._settings.copies(own)):
                for rank, place in enumerate(devices.places(self._settings.of(own), replica, self._assumed)):
                    if place.type == "cuda":
                        name = replica_name(own, replica) + f" (rank {rank})" * bool(rank)
                        found[place.index].append(Process(own, name, need))
        cards = [Card(index, self._size(index), processes) for index, processes in sorted(found.items())]
        return [card for card in cards if stage in (None, *(process.stage for process in card.processes))]

    def fits(self, positions: int) -> bool:
        return all(memory.fits(card.needs, card.size, positions) for card in self.cards())

    def reserve(self, stage: str) -> int:
        """`cache_bytes`, for a stage that is about to load.

        With no `gpu_memory`, only those with a cache or a DiT check the whole plan.
        """
        need = self.need(stage)
        holds_dit = stage == "dit" and not self._settings.enable_cpu_offload
        checks = need and (need.per_position or holds_dit or self._is_limited(stage))
        return self.cache_bytes(stage) if checks else memory.HOST_CACHE

    def cache_bytes(self, stage: str) -> int:
        """The same for all its ranks and replicas. It fails if one of their devices is too small."""
        if not self._device(stage).is_cuda:
            self._check_host(stage)
            return memory.HOST_CACHE
        return min((self._share(stage, card) for card in self.cards(stage)), default=memory.HOST_CACHE)

    def cache_positions(self, stage: str) -> int:
        need = self.need(stage)
        assert need
        return self.cache_bytes(stage) // need.per_position

    def resident_bytes(self, stage: str) -> int:
        """Of its weights that would otherwise be streamed from the host."""
        need = self.need(stage)
        if not need or not need.streamed:
            return 0
        return min((memory.resident_bytes(card.needs, card.size) for card in self.cards(stage)), default=0)

    def allowance(self, stage: str) -> int | None:
        """What a stage's tensors may take of its card for a moment, without its cache.

        That is its need, and of what no stage has, all or under `gpu_memory` an equal share.
        """
        if not self.need(stage) or not self._device(stage).is_cuda:
            return None
        need = self.needs()[stage]
        unclaimed = min(
            memory.unclaimed(card.needs, card.size) // (len(card.processes) if self._settings.gpu_memory else 1)
            for card in self.cards(stage)
        )
        return need.fixed + need.working + self.resident_bytes(stage) + unclaimed

    def enforce(self, stage: str) -> None:
        """For a stage that has loaded. Under `gpu_memory`, work that needs more than its share fails from now on."""
        if not self.need(stage) or not self._is_limited(stage):
            return
        device = self._device(stage)
        share = (self.allowance(stage) or 0) + self.cache_bytes(stage)
        held = device.held_bytes()
        if held > share / memory.CACHED:  # less than that has been left unclaimed
            logger.warning("the %s holds %.2f GiB, and its share of gpu_memory is %.2f", stage, held / GIB, share / GIB)
        device.limit(max(share, held + memory.WORKING * (held > share)))

    def _is_limited(self, stage: str) -> bool:
        return bool(self._settings.gpu_memory) and self._device(stage).is_cuda

    def _device(self, stage: str) -> Any:
        settings = self._settings.of(stage)
        return devices.Device.assumed(settings) if self._assumed else devices.Device.open(settings)

    def _size(self, index: int) -> int:
        limit = self._settings.gpu_bytes
        if limit and self._assumed:
            return limit
        usable = devices.gpu_sizes()[index] - memory.HEADROOM
        return min(limit or usable, usable)

    def _share(self, stage: str, card: Card) -> int:
        name = next(process.name for process in card.processes if process.stage == stage)
        needs = {process.name: process.need for process in card.processes}
        largest = max(card.processes, key=lambda process: process.need)
        ranks = self._settings.of(largest.stage).ranks
        return memory.cache_bytes(name, needs, card.size, ranks, card.size == self._settings.gpu_bytes)

    def _check_host(self, stage: str) -> None:
        processes = self._settings.of(stage).ranks * self._settings.copies(stage)
        need = self.need(stage) or MemoryNeed(0)
        wanted = need.fixed * processes + memory.shared_bytes([need])
        total = psutil.virtual_memory().total
        if wanted > total:
            raise SetupError(
                f"the {stage} needs {wanted / GIB:.1f} GiB of memory, and this machine has {total / GIB:.1f}"
            )
