"""Who holds which page of the KV cache. A free page keeps its content for reuse until it is needed."""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """Owns the pages' reference counts and the prefix cache's index. Only its scheduler's thread uses it."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._ref_counts = [0] * count
        self._free = OrderedDict.fromkeys(range(count))  # taken from the left: blank pages, then the longest unused
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The pages of the longest prefix that is cached."""
        pages = []
        for digest in digests:
            if digest not in self._by_digest:
                break
            pages.append(self._by_digest[digest])
        return pages

    def can_supply(self, reused: list[int], new: int) -> bool:
        return new + sum(page in self._free for page in reused) <= self.free

    def share(self, pages: list[int]) -> None:
        for page in pages:
            self._ref_counts[page] += 1
            self._free.pop(page, None)

    def take(self) -> int:
        page, _ = self._free.popitem(last=False)
        if page in self._digests:
            del self._by_digest[self._digests.pop(page)]
        self._ref_counts[page] = 1
        return page

    def publish(self, page: int, digest: bytes) -> None:
        if digest not in self._by_digest:
            self._by_digest[digest] = page
            self._digests[page] = digest

    def release(self, pages: Iterable[int]) -> None:
        for page in reversed(list(pages)):  # a prefix's end is of no use without its start, so it goes first
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._digests)
