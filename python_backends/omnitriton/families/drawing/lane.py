"""The first and last stages' way of working: one request at a time, on a thread apart from the engine's."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

import torch

from omnitriton.families.drawing.checks import check_drawing
from omnitriton.families.drawing.parts import Parts
from omnitriton.messages import Drawing, Open
from omnitriton.worker import Job, Port, Worker

Value = TypeVar("Value")


class LaneWorker(Worker):
    takes: ClassVar[type[Open]]

    def __init__(self, parts: Parts) -> None:
        self.parts, self.settings, self.device = parts, parts.settings, parts.device
        self._lane = ThreadPoolExecutor(1, "lane", parts.device.step_aside)

    def work(self, port: Port, opening: Any) -> None:
        raise NotImplementedError

    def open(self, port: Port, opening: Open) -> Job:
        self.submit(port, opening, self.work)
        return Job()

    def submit(self, port: Port, opening: Open, work: Callable[[Port, Any], None]) -> None:
        if not isinstance(opening, self.takes):
            raise self.refusal()
        if isinstance(opening, Drawing):
            check_drawing(opening, self.parts.family.capabilities)
        self._lane.submit(self._run, port, partial(work, port, opening))

    def warm_up(self, work: Callable[[], object]) -> None:
        """On the lane, since libraries keep their handles and plans by thread."""
        if self.device.is_cuda:
            self._lane.submit(torch.no_grad()(work)).result()
            self.device.release_unused()

    def _run(self, port: Port, work: Callable[[], None]) -> None:
        if not port.closed:
            with port.guard(), torch.no_grad():
                work()
            self.device.release_unused()


class PromptCache(Generic[Value]):
    """Keeps the encodings that were used last."""

    def __init__(self, size: int) -> None:
        self.hits, self._size = 0, size
        self._values: OrderedDict[Hashable, Value] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        self.hits += key in self._values
        self._values[key] = value = self._values.pop(key) if key in self._values else make()
        if len(self._values) > self._size:
            self._values.popitem(last=False)
        return value
