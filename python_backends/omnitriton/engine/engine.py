"""The engine of an autoregressive stage. A step is extend, plan, launch, receive, record."""

import math
import time
from collections.abc import Iterable
from operator import add
from typing import cast

from torch import Tensor

from omnitriton.engine.generation import Generation
from omnitriton.engine.model import Model
from omnitriton.engine.runner import Capacity, PendingStep, Runner
from omnitriton.engine.scheduler import Scheduler, Slack, StepBudget, pages_for
from omnitriton.engine.sequence import Span
from omnitriton.kernels.operands import PAGE
from omnitriton.loading.memory import FEWEST_POSITIONS, IDLE_STEP_TOKENS, STEP_TOKENS
from omnitriton.protocol.settings import Settings

CPU_REST = 4  # decoding steps that take about as long on a CPU as a long prompt's chunk. Smaller chunks waste time
CPU_BACKGROUND = 7  # a CPU's step of up to eight tokens takes little longer than one of a single token


def step_budget(settings: Settings, model: Model, elastic: bool) -> StepBudget:
    """With `elastic`, long prompts get small steps beside streams that are playing, and large ones alone.

    `max_num_batched_tokens` is never exceeded.
    """
    usual, largest = (STEP_TOKENS, IDLE_STEP_TOKENS) if model.device.is_cuda else (128, 256)
    if not elastic:
        usual = largest = max(usual, 256)
    if given := settings.max_num_batched_tokens:
        usual = min(usual, given) if elastic else given
        largest = given
    usual = min(max(usual, 2 * settings.sequences), largest)  # decoding must leave room for prompts
    long = max(1, usual // 2) if elastic else usual
    rest = CPU_REST if elastic and not model.device.is_cuda else 0
    background = math.inf if model.device.is_cuda else CPU_BACKGROUND
    return StepBudget(usual, long, largest, max(model.decoder.attention_parity, FEWEST_POSITIONS), rest, background)


class Engine:
    """Owns the scheduler, the runner and the step in flight. The stage's engine thread runs it.

    `context` is the most rows that a generation may have. Whoever adds a generation removes it.

    On a device that queues work, each step is launched before the one before it is read, so the host's work costs no
    device time. A row whose sample is not known yet is completed on the device.

    A generation's `rules` need that sample on the host. So its step's layers are launched ahead as usual, and its
    sampling follows while they run.

    No step is launched ahead of one with an `awaited` first sample, or the other stage would wait for a time slice.
    """

    runner_type = Runner
    overlaps = True

    def __init__(self, model: Model, settings: Settings, context: int, cache_bytes: int, elastic: bool = False) -> None:
        context = min(context, settings.max_model_len)
        lookahead = model.steps - 1
        pages = min(
            cache_bytes // (model.bytes_per_position * PAGE), settings.sequences * pages_for(context + lookahead)
        )
        pages = pages_for(settings.max_cache_tokens) if settings.max_cache_tokens else pages
        budget = step_budget(settings, model, elastic)
        self.model = model
        self.context = min(context, pages * PAGE - lookahead)
        model.device.release_unused()
        capacity = Capacity(pages, min(settings.sequences, budget.tokens), budget.idle, self.context, model.steps)
        self._runner = self.runner_type(model, capacity, settings)
        self._scheduler = Scheduler(
            pages,
            capacity.sequences,
            budget,
            settings.enable_prefix_caching,
            lambda sequence: self._runner.admit(cast(Generation, sequence)),
            lookahead,
        )
        self.crowded = False  # its owner sets this to keep new generations waiting
        self.slack = Slack.USUAL  # likewise
        self.steps = 0
        self._unknown = [0] * model.outputs
        self._generations: dict[Generation, None] = {}
        self._ruled: set[Generation] = set()
        self._pending: PendingStep | None = None
        self._awaited = False  # of the pending step
        self.on_every_rank = self._runner.ranks.apply
        self._runner.warm_up()

    @property
    def running(self) -> int:
        return len(self._scheduler.running)

    @property
    def waiting(self) -> int:
        """For a place, and not for their input."""
        return sum(each.ready for each in self._scheduler.waiting)

    def allow_rules(self) -> None:
        """Before any generation is added, for a model that samples one token from its `logits`."""
        self._runner.allow_rules()

    def add(self, generation: Generation, urgent: bool = False) -> None:
        generation.max_samples = min(generation.max_samples, self.context - len(generation.rows) + 1)
        self._generations[generation] = None
        if generation.rules:
            self._ruled.add(generation)
        self._scheduler.add(generation, urgent)

    def remove(self, generation: Generation) -> None:
        del self._generations[generation]
        self._ruled.discard(generation)
        self._scheduler.remove(generation)

    def step(self) -> list[tuple[Generation, list[int]]] | None:
        """The samples that have come in, or None if nothing is running and nothing can."""
        self._extend()
        spans = [] if self._awaited else self._scheduler.plan(self.crowded, self.slack)
        if not spans and not self._pending:
            return None
        self.model.device.activate()
        return self._run(spans)

    def _run(self, spans: list[Span]) -> list[tuple[Generation, list[int]]]:
        previous = self._pending
        pending: PendingStep | None
        if self._ruled and any(span.sequence in self._ruled and span.samples for span in spans):
            generations = self._runner.launch_layers(spans)
            sampled = self._receive(previous) if previous else []
            pending = self._runner.launch_sampling(generations)
        else:
            pending = self._runner.launch(spans) if spans else None
            sampled = self._receive(previous) if previous else []
        self._scheduler.record(spans)
        if pending:
            self.steps += 1
            for row, generation in enumerate(pending.generations):
                generation.samples_launched += 1
                generation.in_flight = row
        self._pending = pending if self.overlaps and self.model.device.queues else None
        launched = self._pending.generations if self._pending else ()
        self._awaited = any(each.awaited and each.samples_launched == 1 for each in launched)
        return sampled if self._pending or not pending else self._receive(pending)

    def states(self, rows: Iterable[tuple[Generation, int]]) -> Tensor:
        """A copy, on the device, of `Model.state` for that many first rows of each running generation, end to end."""
        return self._runner.states(rows)

    def pause(self) -> None:
        """Waits until the running step nears its end, so that whatever arrives by then can join the next one."""
        if self._pending:
            self._extend()  # the device stands still if too much is left until afterwards
            self.model.nearly_done.wait()

    def _extend(self) -> None:
        for each in self._generations:
            if len(each.rows) > each.answered or each.samples_launched >= each.max_samples:
                continue
            if (conditioning := each.conditioning()) is not None:
                sample = each.latest if each.in_flight is None else self._unknown
                each.rows.append(self.model.next_row(conditioning, sample))
            elif not each.stalled_at:
                each.stalled_at = time.monotonic()

    def _receive(self, pending: PendingStep) -> list[tuple[Generation, list[int]]]:
        sampled = [
            (each, sample)
            for each, sample in zip(pending.generations, pending.read(), strict=True)
            if each in self._generations
        ]
        for generation, states in pending.states:
            generation.states = states
        for generation, sample in sampled:
            generation.samples += 1
            generation.latest = sample
            generation.in_flight = None
            generation.history.append(sample[0])
            if generation.ready:
                row = generation.rows[-1]
                generation.rows[-1] = (*row[: -len(sample)], *map(add, row[-len(sample) :], sample))
        if self._ruled:
            self._apply_rules(pending)
        return sampled

    def _apply_rules(self, pending: PendingStep) -> None:
        for row, generation in enumerate(pending.generations):
            if generation in self._ruled and (rules := generation.rules):
                rules.accept(generation.latest[0])
                if pending.logprobs and rules.top_logprobs is not None:
                    rules.logprobs = pending.logprobs.row(row, rules.top_logprobs)

    def counters(self) -> dict[str, int]:
        scheduler = self._scheduler
        pool = scheduler.pool
        return {
            "running": len(scheduler.running),
            "waiting": self.waiting,
            "context": self.context,
            "ranks": self.model.device.split.size,
            "cache_tokens": pool.count * PAGE,
            "cache_tokens_used": (pool.count - pool.free) * PAGE,
            "reused_tokens": scheduler.reused_tokens,
            "preemptions": scheduler.preemptions,
            "steps": self.steps,
            "graphed_steps": self._runner.graphed_steps,
        }
