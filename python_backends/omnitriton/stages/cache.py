"""Results by their input's content, within a budget in bytes."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

from omnitriton.stages.tasks import resolve, wait

V = TypeVar("V")


class ContentCache(Generic[V]):
    """The least recently used go first. Without `size`, the budget is a count. One thread at a time may call it."""

    def __init__(self, budget: int, size: Callable[[V], int] = lambda _: 1) -> None:
        self.bytes = 0
        self.hits = 0
        self._budget = budget
        self._size = size
        self._values: OrderedDict[Hashable, V] = OrderedDict()
        self._waiting: dict[Hashable, list[Future[V | None]]] = {}  # for what some stream is computing

    def get(self, key: Hashable) -> V | None:
        if key not in self._values:
            return None
        self.hits += 1
        self._values.move_to_end(key)
        return self._values[key]

    def put(self, key: Hashable, value: V) -> None:
        if key in self._values or self._size(value) > self._budget:
            return
        self._values[key] = value
        self.bytes += self._size(value)
        while self.bytes > self._budget:
            self.bytes -= self._size(self._values.popitem(last=False)[1])

    def get_or_make(self, key: Hashable, make: Callable[[], V]) -> V:
        if (value := self.get(key)) is None:
            value = make()
            self.put(key, value)
        return value

    async def compute(self, key: Hashable, make: Callable[[], Awaitable[V]]) -> V:
        """Streams that want the same value share one `make`. If its stream fails or leaves, the next takes over."""
        value = self.get(key)
        while value is None and key in self._waiting:
            self._waiting[key].append(Future())
            value = await wait(self._waiting[key][-1])
            value = self.get(key) if value is None else value
        if value is not None:
            return value
        self._waiting[key] = []
        try:
            value = await make()
            self.put(key, value)
            return value
        finally:
            for future in self._waiting.pop(key):
                resolve(future, value)
