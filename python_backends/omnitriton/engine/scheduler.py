"""What each step computes: continuous batching, chunked prefill, prefix reuse and preemption. It holds no tensor."""

import hashlib
from array import array
from collections.abc import Callable
from itertools import chain

from omnitriton.engine.pages import PagePool
from omnitriton.engine.sequence import Sequence, Span
from omnitriton.kernels.operands import PAGE


def pages_for(positions: int) -> int:
    return -(-positions // PAGE)


class Scheduler:
    """The oldest sequence always gets the pages it needs, so no sequence may outgrow the whole pool."""

    def __init__(
        self, pages: int, slots: int, budget: int, reuse: bool, on_admit: Callable[[Sequence], None] = lambda _: None
    ) -> None:
        self.pool = PagePool(pages)
        self.running: list[Sequence] = []  # oldest first
        self.waiting: list[Sequence] = []
        self.preemptions = self.reused_tokens = 0
        self._slots, self._budget, self._reuse, self._on_admit = list(range(slots)), budget, reuse, on_admit

    def add(self, sequence: Sequence, urgent: bool = False) -> None:
        sequence.urgent = urgent
        self.waiting.insert(0 if urgent else len(self.waiting), sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot is None:
            self.waiting.remove(sequence)
        else:
            self._evict(sequence)

    def plan(self, crowded: bool = False) -> list[Span]:
        """Running sequences first, so that a long prompt never holds up a stream that is already playing.

        While `crowded`, only urgent sequences join those that are running.
        """
        preemptions, spans, room = self.preemptions, [], self._budget
        for sequence in list(self.running):
            if room and sequence.ready and sequence.slot is not None and self._grow(sequence):
                spans.append(self._next_span(sequence, room))
                room -= spans[-1].end - spans[-1].start
        if self.preemptions == preemptions:
            full = crowded and bool(spans)
            for sequence in [s for s in self.waiting if s.ready and (s.urgent or not full)] if self._slots else ():
                if not (room and self._admit(sequence)):
                    break
                spans.append(self._next_span(sequence, room))
                room -= spans[-1].end - spans[-1].start
        return spans

    def record(self, spans: list[Span]) -> None:
        for sequence, start, end in spans:
            sequence.computed = end
            if end == len(sequence.rows):
                sequence.answered = end
            self._publish(sequence, start)

    def _publish(self, sequence: Sequence, start: int) -> None:
        for index in range(start // PAGE, sequence.computed // PAGE) if self._reuse else ():
            self.pool.publish(sequence.pages[index], _digest(sequence, index))

    @staticmethod
    def _next_span(sequence: Sequence, room: int) -> Span:
        return Span(sequence, sequence.computed, min(len(sequence.rows), sequence.computed + room))

    def _grow(self, sequence: Sequence) -> bool:
        """Finds pages for all its rows, at the cost of the youngest sequences. False if it was the youngest."""
        while len(sequence.pages) * PAGE < len(sequence.rows):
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

    def _admit(self, sequence: Sequence) -> bool:
        reusable = (len(sequence.rows) - 1) // PAGE if self._reuse else 0  # the last row must run, to give logits
        reused = self.pool.find(_digest(sequence, index) for index in range(reusable))
        new = pages_for(len(sequence.rows)) - len(reused)
        if not self._slots or not self.pool.can_supply(reused, new):
            return False
        self.pool.share(reused)
        sequence.pages = array("i", reused + [self.pool.take() for _ in range(new)])
        sequence.slot, sequence.computed = self._slots.pop(), len(reused) * PAGE
        sequence.urgent = True
        self.reused_tokens += sequence.computed
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._on_admit(sequence)  # which may compute some rows in a way of its own
        self._publish(sequence, len(reused) * PAGE)
        return True

    def _evict(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        self._slots.append(sequence.slot)
        sequence.slot, sequence.computed, sequence.pages = None, 0, array("i")


def _digest(sequence: Sequence, index: int) -> bytes:
    digests = sequence.digests
    while len(digests) <= index:
        rows = array("q", chain.from_iterable(sequence.rows[len(digests) * PAGE : (len(digests) + 1) * PAGE]))
        digests.append(hashlib.blake2b((digests[-1] if digests else b"") + rows.tobytes(), digest_size=16).digest())
    return digests[index]
