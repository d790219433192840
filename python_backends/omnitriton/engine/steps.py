"""Which pictures the next denoising step works on. It holds no tensor."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

BUDGET = 12_288  # rows in a batch. A card is kept busy by fewer, so more would only delay the first in line


@dataclass(eq=False)
class Run:
    rows: int  # that one step computes
    steps: int
    key: Hashable | None  # runs with equal keys may share a step; with None, a run goes alone
    done: int = 0
    due: float = 0  # on the scheduler's clock


Kind = TypeVar("Kind", bound=Run)


class StepScheduler(Generic[Kind]):
    """Fair queueing: runs go in the order in which they would end if all shared the device equally.

    So a small run overtakes a large one, equal ones go in order, and nothing ends later than it would by sharing.
    """

    def __init__(self, one_at_a_time: bool = False) -> None:
        self.runs: list[Kind] = []
        self._one_at_a_time = one_at_a_time  # for a model that keeps a run's state between steps
        self._clock = 0.0  # rows that each run would have had by now
        self._sharing: list[Run] = []  # those that would still be running

    def add(self, run: Kind) -> None:
        run.due = self._clock + run.rows * run.steps
        self.runs.append(run)
        self._sharing.append(run)

    def remove(self, run: Kind) -> None:
        self.runs.remove(run)
        self._sharing = [each for each in self._sharing if self.runs and (each is not run or run.done >= run.steps)]

    def plan(self) -> list[Kind]:
        if not self.runs:
            return []
        first, *others = sorted(self.runs, key=lambda run: (not (self._one_at_a_time and run.done), run.due))
        batch, room = [first], BUDGET - first.rows
        for run in () if self._one_at_a_time or first.key is None else others:
            if run.key == first.key and run.rows <= min(room, 2 * first.rows):  # a larger one would set the pace
                batch.append(run)
                room -= run.rows
        return batch

    def record(self, batch: list[Kind]) -> None:
        self._clock += sum(run.rows for run in batch) / max(len(self._sharing), 1)
        self._sharing = [run for run in self._sharing if run.due > self._clock]
