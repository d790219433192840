"""The engine of an autoregressive stage. A step is plan, run, record."""

from typing import cast

from torch import Tensor

from omnitriton.engine.generation import Generation
from omnitriton.engine.model import Model
from omnitriton.engine.runner import Capacity, Runner
from omnitriton.engine.scheduler import Scheduler, pages_for
from omnitriton.kernels.operands import PAGE
from omnitriton.settings import Settings


class Engine:
    """`context` is the most rows that a generation may have. Its owner keeps to that, and removes it in the end."""

    def __init__(self, model: Model, settings: Settings, context: int, cache_bytes: int) -> None:
        context = min(context, settings.max_model_len)
        pages = min(cache_bytes // (model.bytes_per_position * PAGE), settings.sequences * pages_for(context))
        pages = pages_for(settings.max_cache_tokens) if settings.max_cache_tokens else pages
        tokens = settings.max_num_batched_tokens or (1024 if model.device.is_cuda else 256)
        self.model, self.context = model, min(context, pages * PAGE)
        model.device.release_unused()
        capacity = Capacity(pages, min(settings.sequences, tokens), tokens, self.context)
        self._runner = Runner(model, capacity)
        self._scheduler = Scheduler(
            pages,
            capacity.sequences,
            tokens,
            settings.enable_prefix_caching,
            lambda sequence: self._runner.admit(cast(Generation, sequence)),
        )
        self._steps = 0
        self._runner.warm_up()

    @property
    def running(self) -> int:
        return len(self._scheduler.running)

    def add(self, generation: Generation, urgent: bool = False) -> None:
        self._scheduler.add(generation, urgent)

    def remove(self, generation: Generation) -> None:
        self._scheduler.remove(generation)

    def step(self) -> list[tuple[Generation, list[int]]] | None:
        """The step's samples, or None if no generation could run."""
        if not (spans := self._scheduler.plan()):
            return None
        self.model.device.activate()
        samples = self._runner.run(spans)
        self._scheduler.record(spans)
        self._steps += 1
        drawn = list(zip([cast(Generation, span.sequence) for span in spans if span.samples], samples, strict=True))
        for generation, sample in drawn:
            generation.samples += 1
            generation.history.append(sample[0])
        return drawn

    def tapped(self, generation: Generation, start: int, end: int) -> Tensor:
        """Valid from a generation's sample until the next step."""
        return self._runner.tapped(generation, start, end)

    def counters(self) -> dict[str, int]:
        scheduler, pool = self._scheduler, self._scheduler.pool
        return {
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "context": self.context,
            "cache_tokens": pool.count * PAGE,
            "cache_tokens_used": (pool.count - pool.free) * PAGE,
            "reused_tokens": scheduler.reused_tokens,
            "preemptions": scheduler.preemptions,
            "steps": self._steps,
            "graphed_steps": self._runner.graphed_steps,
        }
