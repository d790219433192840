"""The one place that buckets sizes and captures CUDA graphs."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import Generic, TypeVar

from omnitriton.ops.device import Device

Key = TypeVar("Key", bound=Hashable)
Replay = Callable[[], None]
Wrapper = Callable[[Replay], Replay]  # is given each graph as soon as it has been captured


class Graphs(Generic[Key]):
    """Owns the CUDA graphs of `work(key)`. For a key that has none, `work` is simply called.

    `work` reads and writes buffers that never move, and never reads a tensor on the host. They must describe a call
    that is all padding when this is made. `keys` come largest first, so that the others fit in its scratch memory.
    """

    def __init__(
        self, device: Device, work: Callable[[Key], None], keys: Iterable[Key] = (), wrap: Wrapper | None = None
    ) -> None:
        self._device = device
        self._work = work
        self._wrap = wrap
        self._replays: dict[Key, Replay] = {}
        for key in keys if device.graphs else ():
            self.capture(key)

    def capture(self, key: Key, compiled: bool = False) -> None:
        replay = self._device.capture(partial(self._work, key), compiled)
        self._replays[key] = self._wrap(replay) if self._wrap else replay

    def __call__(self, key: Key) -> None:
        if replay := self._replays.get(key):
            replay()
        else:
            self._work(key)


class BucketedGraphs(Graphs[int]):
    """Work of any size, padded to the next of `sizes`."""

    def __init__(
        self, device: Device, work: Callable[[int], None], sizes: list[int], wrap: Wrapper | None = None
    ) -> None:
        super().__init__(device, work, reversed(sizes), wrap)
        self.sizes = sizes

    def padded(self, size: int) -> int:
        """The size that a call really has."""
        return fit(size, self.sizes) if self._device.ops.graphable else size

    def __call__(self, size: int) -> None:
        super().__call__(self.padded(size))


class SlicedGraphs(BucketedGraphs):
    """For work that yields the arithmetic that it has done, so that without a graph it can be run a slice at a time."""

    def __init__(self, device: Device, work: Callable[[int], Iterator[float]], sizes: list[int]) -> None:
        super().__init__(device, lambda size: deque(work(size), maxlen=0).clear(), sizes)
        self._slices = work

    def slices(self, size: int) -> Iterator[float]:
        if self._replays:
            self(size)
        else:
            yield from self._slices(self.padded(size))


def buckets(largest: int, smallest: int = 1) -> list[int]:
    """The sizes that get a graph: powers of two, from 16 on the sizes halfway between too, and `largest`."""
    powers = [1 << bit for bit in range(largest.bit_length())]
    sizes = {*powers, *(power * 3 // 2 for power in powers if power >= 16), largest}
    return sorted(size for size in sizes if min(smallest, largest) <= size <= largest)


def fit(size: int, sizes: list[int]) -> int:
    return next(bucket for bucket in sizes if bucket >= size)


def lengths_up_to(longest: int, unit: int) -> list[int]:
    """The lengths that get graphs: multiples of `unit`, each about a quarter more than the last."""
    return [count * unit for count in counts_up_to(-(-longest // unit), smallest=2, fineness=4)]


def counts_up_to(largest: int, smallest: int, fineness: int) -> list[int]:
    """Each is more than the last by about one part in `fineness`."""
    counts = [largest]
    while counts[-1] > smallest:
        counts.append(counts[-1] * fineness // (fineness + 1))
    return counts[::-1]
