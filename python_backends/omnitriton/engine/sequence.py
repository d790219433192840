"""A stream as the scheduler sees it."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

Row = tuple[int, ...]  # one position's input: the ids of the vectors to sum. A negative id adds nothing.


@dataclass(eq=False)
class Sequence:
    """A row is appended after each sample, whenever there is one. Until then the sequence waits.

    Equal rows after equal rows must mean equal keys and values. So where a position's input is given as a vector,
    its row holds a negative number that stands for the vector's content.
    """

    rows: list[Row]
    computed: int = 0  # rows whose keys and values are in the cache
    answered: int = 0  # len(rows) at the latest sample
    urgent: bool = False  # someone is already listening to it, or it has run before
    background: bool = False  # it lets others start first, and on a CPU keeps their steps short
    arrival: int = 0
    overtaken: int = 0  # later sequences that started while it waited
    stalled_at: float | None = None  # since when it has lacked the input for its next row, as live speech may
    slot: int | None = None  # its place in per-sequence tables, while it is running
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    digests: list[bytes] = field(default_factory=list)  # of each full page's rows and all before them

    @property
    def ready(self) -> bool:
        return len(self.rows) > self.answered


class Span(NamedTuple):
    """The rows of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int

    @property
    def samples(self) -> bool:
        return self.end == len(self.sequence.rows)
