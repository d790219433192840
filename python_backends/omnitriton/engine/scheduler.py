"""What each step computes: continuous batching, chunked prefill, prefix reuse and preemption. It holds no tensor."""

import hashlib
import marshal
import math
import time
from array import array
from bisect import insort
from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from itertools import count, islice
from operator import attrgetter
from typing import NamedTuple

from omnitriton.engine.pages import PagePool
from omnitriton.engine.sequence import Sequence, Span
from omnitriton.kernels.operands import PAGE

PATIENCE = 3  # steps that shorter prompts may fill before the oldest has one
OVERTAKES = 64  # later sequences that may start before one that waits for pages
MOST_CANDIDATES = 128  # waiting sequences that a step considers
IDLE_AFTER = 1.0  # seconds without input, after which a sequence gives its place to one that needs it


def pages_for(positions: int) -> int:
    return -(-positions // PAGE)


class StepBudget(NamedTuple):
    """How much prefill a step takes, in tokens at a prompt's start. Further in, attention makes a token cost more."""

    tokens: int  # while any sequence is decoding
    long: int  # of those, for the prompts that need more than one step
    idle: int  # while none is decoding
    doubling: float = math.inf  # the position at which a token costs twice as much
    rest: int = 0  # decoding steps with no long prompt, after each step with one
    background: float = math.inf  # tokens of background sequences, in a step that others are waiting on

    @classmethod
    def fixed(cls, tokens: int) -> "StepBudget":
        return cls(tokens, tokens, tokens)

    def cost(self, position: int) -> float:
        return 1 + position / self.doubling


class Slack(Enum):
    """How long the streams that are playing can wait for their next token."""

    NONE = auto()  # only a few short prompts join a step
    USUAL = auto()
    AMPLE = auto()  # a step may be twice the usual


class _Prefill(NamedTuple):
    sequence: Sequence
    work: float  # that is left, in the budget's unit

    @property
    def rank(self) -> tuple[bool, bool, float]:
        """One that is under way gives way only to one of half its work, so that a shared prefix is computed once."""
        if self.sequence.slot is None:
            return not self.sequence.urgent, self.sequence.background, self.work
        return True, self.sequence.background, self.work / 2


class Scheduler:
    """Owns the running and waiting queues, the slots and the page pool. The stage's engine thread runs it.

    The oldest sequence always gets the pages it needs, so no sequence may outgrow the whole pool.
    """

    def __init__(
        self,
        pages: int,
        slots: int,
        budget: StepBudget,
        reuse: bool,
        on_admit: Callable[[Sequence], None] = lambda _: None,
        lookahead: int = 0,
    ) -> None:
        """A running sequence has pages for `lookahead` rows more than it has."""
        self.pool = PagePool(pages)
        self.running: list[Sequence] = []  # oldest first
        self.waiting: list[Sequence] = []
        self.preemptions = 0
        self.reused_tokens = 0
        self._slots = list(range(slots))
        self._budget = budget
        self._reuse = reuse
        self._lookahead = lookahead
        self._on_admit = on_admit
        self._arrivals = count()
        self._background_turns = count(1)
        self._passed_over = 0  # steps since the oldest prompt was last worked on
        self._resting = 0  # decoding steps until long prompts may join again

    def add(self, sequence: Sequence, urgent: bool = False) -> None:
        sequence.urgent = urgent
        sequence.arrival = next(self._arrivals)
        place = 0 if urgent else len(self.waiting)
        while place and not sequence.background and _gives_way(self.waiting[place - 1]):
            place -= 1
            self.waiting[place].overtaken += 1
        self.waiting.insert(place, sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot is None:
            self.waiting.remove(sequence)
        else:
            self._evict(sequence)

    def plan(self, crowded: bool = False, slack: Slack = Slack.USUAL) -> list[Span]:
        """A token for each sequence that is decoding, and then prompts, the shortest first.

        While `crowded`, only urgent sequences join those that are running.
        """
        self._evict_idle()
        preemptions = self.preemptions
        spans: list[Span] = []
        prefills: list[_Prefill] = []
        for sequence in list(self.running):
            rows = len(sequence.rows)
            if rows <= sequence.answered or sequence.slot is None:
                continue
            if len(sequence.pages) * PAGE < rows + self._lookahead and not self._grow(sequence):
                continue
            if sequence.computed + 1 < rows:
                prefills.append(self._prefill(sequence, sequence.computed))
            elif len(spans) < self._budget.tokens:
                spans.append(Span(sequence, sequence.computed, rows))
        if self.preemptions == preemptions:
            prefills += self._admissible(only_urgent=crowded and bool(spans or prefills))
        if self._budget.background < math.inf and _has_foreground(spans, prefills):
            spans, prefills = self._with_little_background(spans, prefills)
        chunks = self._divide(prefills, len(spans), slack) if prefills else []
        self._resting = max(self._resting - 1, 0)
        return spans + chunks

    def _with_little_background(self, spans: list[Span], prefills: list[_Prefill]) -> tuple[list[Span], list[_Prefill]]:
        """Background sequences take turns at decoding, and now and then one of their prompts goes on."""
        turn = next(self._background_turns)
        room = int(self._budget.background)
        decoding = deque(span for span in spans if span.sequence.background)
        decoding.rotate(-turn * room)
        kept = [span for span in spans if not span.sequence.background] + [*islice(decoding, room)]
        waiting = [each for each in prefills if each.sequence.background]
        starting = [] if turn % (PATIENCE + 1) else waiting[:1]
        return kept, [each for each in prefills if not each.sequence.background] + starting

    def _evict_idle(self) -> None:
        """Makes room for the next sequence that could run. An evicted one is computed again when its input comes."""
        if not (wanted := next((each for each in self.waiting if each.ready), None)):
            return
        latest = time.monotonic() - IDLE_AFTER
        for idle in [each for each in self.running if each.stalled_at and each.stalled_at < latest and not each.ready]:
            if self._slots and self._has_room(wanted, self._cached_pages(wanted)):
                return
            self._evict(idle)
            self.waiting.insert(0, idle)

    def _prefill(self, sequence: Sequence, computed: int) -> _Prefill:
        return _Prefill(sequence, (len(sequence.rows) - computed) * self._budget.cost(computed))

    def _admissible(self, only_urgent: bool) -> list[_Prefill]:
        """In order of arrival. One that finds too few pages is passed for a while, and then the others wait for it."""
        found: list[_Prefill] = []
        ready = (each for each in self.waiting if each.ready and (each.urgent or not only_urgent))
        for sequence in islice(ready, MOST_CANDIDATES if self._slots else 0):
            reused = self._cached_pages(sequence)
            if self._has_room(sequence, reused):
                found.append(self._prefill(sequence, len(reused) * PAGE))
            elif sequence.urgent or sequence.overtaken >= OVERTAKES:
                break
            if len(found) == len(self._slots):
                break
        return found

    def _divide(self, prefills: list[_Prefill], decoding: int, slack: Slack) -> list[Span]:
        """Shares what is left of the step among prompts, which are given oldest first."""
        budget = self._budget
        oldest = prefills[0].sequence
        overdue = self._passed_over >= PATIENCE
        shared = decoding or any(each.work <= budget.tokens for each in prefills)
        usual = min(2 * budget.tokens, budget.idle) if slack is Slack.AMPLE else budget.tokens
        room: float = usual - decoding if decoding else budget.idle
        long_room: float = budget.long if shared else budget.idle
        if decoding and self._resting:
            long_room = 0
        trickle = budget.tokens / 4
        spans: list[Span] = []
        for sequence, work in sorted(prefills, key=lambda each: (not (overdue and each.sequence is oldest), each.rank)):
            if slack is Slack.NONE and not (overdue and sequence is oldest):
                if work > trickle:
                    continue
                trickle -= work
            long = work > budget.tokens
            allowed = min(room, long_room) if long else room
            if allowed < 1 or (sequence.slot is None and not self._admit(sequence)):
                continue
            cost = budget.cost(sequence.computed)
            tokens = min(len(sequence.rows) - sequence.computed, max(1, int(allowed / cost)))
            spans.append(Span(sequence, sequence.computed, sequence.computed + tokens))
            room -= tokens * cost
            long_room -= tokens * cost * long
            if long:
                self._resting = budget.rest + 1  # this step counts
        self._passed_over = 0 if any(span.sequence is oldest for span in spans) else self._passed_over + 1
        return spans

    def record(self, spans: list[Span]) -> None:
        for sequence, start, end in spans:
            sequence.computed = end
            sequence.stalled_at = None
            if end == len(sequence.rows):
                sequence.answered = end
            if end // PAGE > start // PAGE:
                self._publish(sequence, start)

    def _publish(self, sequence: Sequence, start: int) -> None:
        for index in range(start // PAGE, sequence.computed // PAGE) if self._reuse else ():
            self.pool.publish(sequence.pages[index], _digest(sequence, index))

    def _grow(self, sequence: Sequence) -> bool:
        """Finds pages for all its rows, at the cost of the youngest sequences. False if it was the youngest."""
        while len(sequence.pages) * PAGE < len(sequence.rows) + self._lookahead:
            if self.pool.free:
                sequence.pages.append(self.pool.take())
                continue
            youngest = self.running[-1]
            self._evict(youngest)
            self.waiting.insert(0, youngest)
            self.preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        reusable = (len(sequence.rows) - 1) // PAGE if self._reuse else 0  # the last row must run, to give logits
        return self.pool.find(_digest(sequence, index) for index in range(reusable))

    def _has_room(self, sequence: Sequence, reused: list[int]) -> bool:
        return self.pool.can_supply(reused, pages_for(len(sequence.rows)) - len(reused))

    def _admit(self, sequence: Sequence) -> bool:
        reused = self._cached_pages(sequence)
        if not self._slots or not self._has_room(sequence, reused):
            return False
        new = pages_for(len(sequence.rows)) - len(reused)
        for earlier in self.waiting[: self.waiting.index(sequence)]:
            earlier.overtaken += 1
        self.pool.share(reused)
        sequence.pages = array("i", reused + [self.pool.take() for _ in range(new)])
        sequence.slot = self._slots.pop()
        sequence.computed = len(reused) * PAGE
        sequence.urgent = True
        self.reused_tokens += sequence.computed
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=attrgetter("arrival"))
        self._on_admit(sequence)  # which may compute some rows in a way of its own
        self._publish(sequence, len(reused) * PAGE)
        return True

    def _evict(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        self._slots.append(sequence.slot)
        sequence.slot = None
        sequence.computed = 0
        sequence.pages = array("i")


def _has_foreground(spans: list[Span], prefills: list[_Prefill]) -> bool:
    return not (all(span.sequence.background for span in spans) and all(each.sequence.background for each in prefills))


def _gives_way(waiting: Sequence) -> bool:
    return waiting.background and not waiting.urgent and waiting.overtaken < OVERTAKES


def _digest(sequence: Sequence, index: int) -> bytes:
    digests = sequence.digests
    while len(digests) <= index:
        # The quickest way to their bytes. From version 3 on, equal rows would differ by which objects they share.
        rows = marshal.dumps(sequence.rows[len(digests) * PAGE : (len(digests) + 1) * PAGE], 2)
        digests.append(hashlib.blake2b((digests[-1] if digests else b"") + rows, digest_size=16).digest())
    return digests[index]
