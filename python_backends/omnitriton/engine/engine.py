"""The engine of an autoregressive stage. A step is extend, plan, launch, receive, record."""

from operator import add
from typing import cast

from omnitriton.engine.generation import Generation
from omnitriton.engine.model import Model
from omnitriton.engine.runner import Capacity, Flight, Runner
from omnitriton.engine.scheduler import Scheduler, pages_for
from omnitriton.kernels.operands import PAGE
from omnitriton.settings import Settings


class Engine:
    """`context` is the most rows that a generation may have. Its owner removes it in the end.

    On a device that queues work, each step is launched before the one before it is read, so the host's work costs
    no device time. A row whose sample is not known yet is completed on the device.
    """

    def __init__(self, model: Model, settings: Settings, context: int, cache_bytes: int) -> None:
        context = min(context, settings.max_model_len)
        pages = min(cache_bytes // (model.bytes_per_position * PAGE), settings.sequences * pages_for(context))
        pages = pages_for(settings.max_cache_tokens) if settings.max_cache_tokens else pages
        tokens = settings.max_num_batched_tokens or (1024 if model.device.is_cuda else 256)
        self.model, self.context = model, min(context, pages * PAGE)
        model.device.release_unused()
        capacity = Capacity(pages, min(settings.sequences, tokens), tokens, self.context)
        self._runner = Runner(model, capacity, settings)
        self._scheduler = Scheduler(
            pages,
            capacity.sequences,
            tokens,
            settings.enable_prefix_caching,
            lambda sequence: self._runner.admit(cast(Generation, sequence)),
        )
        self.crowded = False  # its owner sets this to keep new generations waiting
        self._steps, self._unknown = 0, [0] * model.outputs
        self._generations: dict[Generation, None] = {}
        self._flight: Flight | None = None
        self.on_every_rank = self._runner.on_every_rank
        self._runner.warm_up()

    @property
    def running(self) -> int:
        return len(self._scheduler.running)

    def add(self, generation: Generation, urgent: bool = False) -> None:
        generation.max_samples = min(generation.max_samples, self.context - len(generation.rows) + 1)
        self._generations[generation] = None
        self._scheduler.add(generation, urgent)

    def remove(self, generation: Generation) -> None:
        del self._generations[generation]
        self._scheduler.remove(generation)

    def step(self) -> list[tuple[Generation, list[int]]] | None:
        """The samples that have come in, or None if nothing is running and nothing can."""
        self._extend()
        spans, previous = self._scheduler.plan(self.crowded), self._flight
        if not spans and not previous:
            return None
        self.model.device.activate()
        flight = self._runner.launch(spans) if spans else None
        drawn = self._receive(previous) if previous else []
        self._scheduler.record(spans)
        if flight:
            self._steps += 1
            for row, generation in enumerate(flight.generations):
                generation.asked, generation.in_flight = generation.asked + 1, row
        self._flight = flight if self.model.device.queues else None
        return drawn if self._flight or not flight else self._receive(flight)

    def pause(self) -> None:
        """Waits until the running step nears its end, so that whatever arrives by then can join the next one."""
        if self._flight:
            self.model.nearly_done.wait()

    def _extend(self) -> None:
        for each in self._generations:
            if not each.ready and each.asked < each.max_samples and (cue := each.cue()) is not None:
                each.rows.append(self.model.next_row(cue, each.latest if each.in_flight is None else self._unknown))

    def _receive(self, flight: Flight) -> list[tuple[Generation, list[int]]]:
        drawn = [
            (each, sample)
            for each, sample in zip(flight.generations, flight.read(), strict=True)
            if each in self._generations
        ]
        for generation, states in flight.states:
            generation.states = states
        for generation, sample in drawn:
            generation.samples, generation.latest, generation.in_flight = generation.samples + 1, sample, None
            generation.history.append(sample[0])
            if generation.ready:
                row = generation.rows[-1]
                generation.rows[-1] = (*row[: -len(sample)], *map(add, row[-len(sample) :], sample))
        return drawn

    def counters(self) -> dict[str, int]:
        scheduler, pool = self._scheduler, self._scheduler.pool
        return {
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "context": self.context,
            "ranks": self.model.device.split.size,
            "cache_tokens": pool.count * PAGE,
            "cache_tokens_used": (pool.count - pool.free) * PAGE,
            "reused_tokens": scheduler.reused_tokens,
            "preemptions": scheduler.preemptions,
            "steps": self._steps,
            "graphed_steps": self._runner.graphed_steps,
        }
