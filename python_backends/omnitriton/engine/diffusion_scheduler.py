"""Which pictures the next denoising step works on. It holds no tensor."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

BUDGET = 12_288  # rows in a batch. A GPU is kept busy by fewer, so more would only delay the first run
PATIENCE = 3  # the oldest run takes a step whenever the others have had this many times its rows


@dataclass(eq=False)
class DenoisingRun:
    rows: int  # that one step computes
    steps: int
    key: Hashable | None  # runs with equal keys may share a step; with None, a run goes alone
    done: int = 0

    @property
    def left(self) -> int:
        return self.rows * (self.steps - self.done)


RunT = TypeVar("RunT", bound=DenoisingRun)


class DiffusionScheduler(Generic[RunT]):
    """Owns the queue of runs. The dit stage's engine thread runs it.

    The run with the least work left goes first, but the oldest always has a quarter of the device.

    So a small run overtakes large ones, equal ones go in order, and none waits for ever.
    """

    def __init__(self, one_at_a_time: bool = False, most_begun: int | None = None) -> None:
        self.runs: list[RunT] = []  # the oldest first
        self._one_at_a_time = one_at_a_time  # for a model that keeps a run's state between steps
        self._most_begun = most_begun  # the other runs take nothing of the device yet
        self._passed = 0  # rows computed since the oldest run's last step

    def add(self, run: RunT) -> None:
        self.runs.append(run)

    def remove(self, run: RunT) -> None:
        self.runs.remove(run)

    def plan(self) -> list[RunT]:
        if not self.runs:
            return []
        first, *others = self._candidates()
        batch = [first]
        room = BUDGET - first.rows
        for run in () if self._one_at_a_time or first.key is None else others:
            if run.key == first.key and run.rows <= min(room, 2 * first.rows):  # a larger one would set the pace
                batch.append(run)
                room -= run.rows
        return batch

    def record(self, batch: list[RunT]) -> None:
        self._passed = 0 if self.runs[0] in batch else self._passed + sum(run.rows for run in batch)

    def _candidates(self) -> list[RunT]:
        ranked = sorted(self.runs, key=self._rank)
        if not self._most_begun:
            return ranked
        waiting = [run for run in ranked if not run.done]
        places = self._most_begun - (len(ranked) - len(waiting))
        return [run for run in ranked if run.done or run in waiting[:places]]

    def _rank(self, run: RunT) -> tuple[bool, bool, int]:
        begun = self._one_at_a_time and run.done > 0
        overdue = run is self.runs[0] and self._passed >= PATIENCE * (run.left if self._one_at_a_time else run.rows)
        return not begun, not overdue, run.left
