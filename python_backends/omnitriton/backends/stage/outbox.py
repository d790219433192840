"""A stage's outboxes: one for each front, emptied into the envelope that the front keeps waiting here."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from omnitriton.backends.transport.envelopes import HEARTBEAT, Outbox
from omnitriton.protocol.messages import Message

ABANDONED = 12.0  # seconds without an envelope, after which a front is taken to be gone. A front gives up sooner

Release = Callable[[list[Message]], None]  # lets a waiting envelope go


@dataclass
class _Box:
    seen: float
    outbox: Outbox = field(default_factory=Outbox)
    waiting: deque[tuple[float, Release]] = field(default_factory=deque)


class Outboxes:
    """Owns each front's unsent messages and waiting envelopes. Any thread may call in, and envelopes leave on the
    thread that calls `run`.
    """

    def __init__(self, on_abandoned: Callable[[str, bool], None]) -> None:
        self._on_abandoned = on_abandoned  # told the owner, and whether messages were lost
        self._boxes: dict[str, _Box] = {}
        self._changed = threading.Condition()
        self._running = True

    def notice(self, owner: str, release: Release | None = None) -> None:
        """An envelope of this owner's is passing, or with `release` waits here."""
        with self._changed:
            box = self._box(owner)
            box.seen = time.monotonic()
            if release:
                box.waiting.append((box.seen + HEARTBEAT, release))
                if box.outbox:
                    self._changed.notify()

    def put(self, owner: str, messages: list[Message]) -> None:
        with self._changed:
            self._box(owner).outbox.put(messages)
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._running = False
            self._changed.notify()

    def run(self) -> None:
        running = True
        while running:
            with self._changed:
                running = self._running
                if not (leaving := self._due()) and running:
                    self._forget_abandoned()
                    self._changed.wait(HEARTBEAT / 2)
            for release, messages in leaving:
                release(messages)

    def _box(self, owner: str) -> _Box:
        if owner not in self._boxes:
            self._boxes[owner] = _Box(time.monotonic())
        return self._boxes[owner]

    def _due(self) -> list[tuple[Release, list[Message]]]:
        now = time.monotonic()
        leaving = []
        for box in self._boxes.values():
            while box.waiting and (box.outbox or box.waiting[0][0] <= now or not self._running):
                leaving.append((box.waiting.popleft()[1], box.outbox.take()))
        return leaving

    def _forget_abandoned(self) -> None:
        cutoff = time.monotonic() - ABANDONED
        for owner in [owner for owner, box in self._boxes.items() if box.seen < cutoff]:
            self._on_abandoned(owner, bool(self._boxes.pop(owner).outbox))
