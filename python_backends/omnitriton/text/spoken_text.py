"""A stream's text on its way to a talker: through the front end, and cut into the pieces that this talker takes."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from omnitriton.text.front_end import FrontEnd
from omnitriton.text.pauses import Pause
from omnitriton.text.segmenter import ClauseSegmenter, GrowingSegmenter, PassageSegmenter, Segmenter

PAST_A_PASSAGE = 64  # characters: more than the word that ends one

Cut = tuple[str, bool] | None


class Segment(NamedTuple):
    text: str
    ends: bool  # its clause or passage
    pause: float  # seconds of silence after it


class SpokenText:
    """Owns a front end and a segmenter, to which each pause is the end of a text. The engine thread runs it."""

    def __init__(self, front_end: FrontEnd, segmenter: Segmenter, cut: Callable[[], Cut]) -> None:
        self.exhausted = False
        self.add = front_end.add
        self.close = front_end.close
        self._front_end = front_end
        self._segmenter = segmenter
        self._cut = cut
        self._pause = 0.0
        self._progress = 0.0

    @classmethod
    def clauses(cls, front_end: FrontEnd, slow: bool = False) -> "SpokenText":
        segmenter = GrowingSegmenter() if slow else ClauseSegmenter()
        return cls(front_end, segmenter, partial(_clause, segmenter))

    @classmethod
    def passages(cls, front_end: FrontEnd) -> "SpokenText":
        segmenter = PassageSegmenter()
        return cls(front_end, segmenter, partial(_passage, segmenter))

    @classmethod
    def words(cls, front_end: FrontEnd, low_latency: bool) -> "SpokenText":
        segmenter = PassageSegmenter(low_latency)
        return cls(front_end, segmenter, segmenter.next_word)

    @property
    def progress(self) -> float:
        """It never falls, though the text grows as its numbers become words."""
        self._progress = max(self._progress, self._segmenter.progress(self._front_end.to_come))
        return 1.0 if self.exhausted else self._progress

    def next(self) -> Segment | None:
        """None if it needs more text, or has no more."""
        if self.exhausted:
            return None
        while not (found := self._cut()):
            if not self._pull():
                return None
        if not self._segmenter.exhausted:
            return Segment(*found, 0)
        segment = Segment(*found, self._pause)
        self._pause = 0
        self._segmenter.closed = False
        self.exhausted = self._front_end.exhausted
        return segment

    def _pull(self) -> bool:
        item = self._front_end.next()
        if isinstance(item, Pause):
            self._pause = item.seconds
        elif item:
            self._segmenter.add(item)
        self._segmenter.closed = isinstance(item, Pause) or self._front_end.exhausted
        return bool(item) or self._segmenter.closed


def _clause(segmenter: ClauseSegmenter) -> Cut:
    clause = segmenter.next()
    return (clause or "", True) if clause or segmenter.closed else None


def _passage(segmenter: PassageSegmenter) -> Cut:
    ready = segmenter.closed or segmenter.waiting > segmenter.LONGEST + PAST_A_PASSAGE
    return (segmenter.next_passage(), True) if ready else None
