"""What a gateway remembers between requests."""

from collections import OrderedDict
from typing import Generic, TypeVar

Value = TypeVar("Value")

OVERHEAD = 4096  # bytes that each entry is charged besides its own, which bounds their number


class Store(Generic[Value]):
    """Owns values up to a total size, and drops those used longest ago. The gateway's event loop runs it."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._size = 0
        self._entries: OrderedDict[str, tuple[Value, int]] = OrderedDict()

    def put(self, key: str, value: Value, size: int) -> bool:
        """False if it is larger than the store, which is then left as it was."""
        if size + OVERHEAD > self._limit:
            return False
        self.remove(key)
        self._entries[key] = (value, size + OVERHEAD)
        self._size += size + OVERHEAD
        while self._size > self._limit:
            self.remove(next(iter(self._entries)))
        return True

    def get(self, key: str) -> Value | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def remove(self, key: str) -> None:
        if key in self._entries:
            self._size -= self._entries.pop(key)[1]
