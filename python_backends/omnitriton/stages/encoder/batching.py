"""Which pieces of which inputs the device encodes next. It holds no tensor."""

import math
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from omnitriton.ops.device import Device
from omnitriton.stages.tasks import resolve

PATIENCE = 3  # calls that smaller inputs may fill before the oldest leads one
DRAIN = math.inf
POLL = 0.0002  # seconds
LONGEST_POLL = 1.0  # after which it blocks, so that a stuck GPU shows as a stuck step
GPU_TURN = 4e12  # operations between checks for new inputs: about 10 ms
HOST_TURN = 1.5e10  # about 0.1 s


class Piece(Protocol):
    @property
    def size(self) -> int: ...


P = TypeVar("P", bound=Piece)


@dataclass(eq=False)
class _Input(Generic[P]):
    pieces: deque[P]
    background: bool
    done: Future[None] = field(default_factory=Future)
    alone: bool = False  # it was in a call that failed

    @property
    def rank(self) -> tuple[bool, int]:
        return self.background, sum(piece.size for piece in self.pieces)


class BatchQueue(Generic[P]):
    """Fills each call of `encode` up to `capacity` with pieces, from the inputs that have least left.

    `encode` yields the arithmetic that it has launched, wherever it can stop, or `DRAIN` before it reads a result.
    Only the engine thread may call this.
    """

    def __init__(self, device: Device, capacity: int, encode: Callable[[list[P]], Iterator[float]]) -> None:
        self.calls = 0
        self._device = device
        self._capacity = capacity
        self._encode = encode
        self._inputs: list[_Input[P]] = []  # the oldest first
        self._batch: dict[_Input[P], int] = {}  # of the call under way, with each one's number of pieces
        self._call: Iterator[float] | None = None
        self._passed_over = 0
        self.launched = device.signal()  # the end of its latest turn on the device
        self.draining = False  # its next turn reads a result

    def submit(self, pieces: Iterable[P], background: bool = False) -> Future[None]:
        """Cancelling the future drops what is left of them."""
        self._inputs.append(_Input(deque(pieces), background))
        return self._inputs[-1].done

    @property
    def busy(self) -> bool:
        return bool(self._inputs)

    @property
    def has_foreground_work(self) -> bool:
        return not all(each.background or each.done.done() for each in self._inputs)

    def step(self) -> bool:
        """One call, or one turn's worth of a long one. False if there is nothing to do."""
        self._inputs = [each for each in self._inputs if not each.done.done()]
        if all(each.done.done() for each in self._batch):
            self._batch = {}
            self._call = None
        if not self._inputs:
            self.draining = False
            return False
        if not self._call:
            self._batch = self._plan()
            self._call = self._encode([each.pieces[at] for each, count in self._batch.items() for at in range(count)])
            self.calls += 1
        try:
            if not self._advance(self._call):
                return True
        except Exception as error:
            self._fail(error)
        else:
            self._record()
        self._batch = {}
        self._call = None
        return True

    def _plan(self) -> dict[_Input[P], int]:
        oldest = self._inputs[0]
        overdue = self._passed_over >= PATIENCE
        first, *others = sorted(self._inputs, key=lambda each: (not (overdue and each is oldest), each.rank))
        batch = {}
        room = max(self._capacity, first.pieces[0].size)
        for each in [first] if first.alone else [first, *(other for other in others if not other.alone)]:
            for count, piece in enumerate(each.pieces, 1):
                if piece.size > room:
                    break
                batch[each] = count
                room -= piece.size
        self._passed_over = 0 if oldest in batch else self._passed_over + 1
        return batch

    def _advance(self, call: Iterator[float]) -> bool:
        """Whether the call has ended."""
        left = GPU_TURN if self._device.is_cuda else HOST_TURN
        self._device.activate()
        self.draining = False
        self.launched.wait()  # or the host would queue a whole call ahead of whatever arrives
        for operations in call:
            left -= operations
            if left <= 0:
                self.launched.queue()
                self.draining = operations == DRAIN
                return False
        return True

    def _record(self) -> None:
        for each, count in self._batch.items():
            for _ in range(count):
                each.pieces.popleft()
            if not each.pieces:
                resolve(each.done, None)

    def _fail(self, error: Exception) -> None:
        """Such as a GPU out of memory. The call's inputs are tried again one by one, so that the cause fails alone."""
        traceback.clear_frames(error.__traceback__)  # they hold its tensors
        self._device.release_unused()
        for each in self._batch:
            each.alone = True
            if len(self._batch) == 1:
                resolve(each.done, error)


class Turns:
    """Gives the device to queues in turn. It does not wait for the device, so requests go on arriving and decoding."""

    def __init__(self, queues: list[BatchQueue]) -> None:
        self.queues = queues  # the longest unserved first
        self._latest = 0.0  # when the last of them had its turn

    @property
    def patience(self) -> float | None:
        return POLL if any(queue.busy for queue in self.queues) else None

    def step(self) -> bool:
        if not self.queues[-1].launched.reached and time.monotonic() - self._latest < LONGEST_POLL:
            return False
        for queue in sorted(self.queues, key=lambda queue: not queue.draining):  # they may share a result's buffer
            if queue.step():
                self.queues = [*(other for other in self.queues if other is not queue), queue]
                self._latest = time.monotonic()
                return True
        return False
