"""Vectors that take the place of tokens, in a buffer that the prefill graphs read."""

from operator import attrgetter
from typing import cast

from torch import Tensor

from omnitriton.engine.generation import Generation
from omnitriton.engine.sequence import Span
from omnitriton.ops.device import Device


class InjectionBuffer:
    """A row for each token of a step: its vectors, or zeros. An injected position's ids embed to zero, so the layers
    add every row, and a step with media is the same graph as one without.
    """

    def __init__(self, device: Device, tokens: int, depth: int, width: int) -> None:
        self.vectors: Tensor = device.zeros(tokens, depth, width)
        self._source = device.pinned(tokens * depth * width, dtype=device.dtype)
        self._dirty = 0  # rows that may not be zero

    def send(self, spans: list[Span]) -> bool:
        """Whether the step has any vectors. The copies of the step before must have left the host."""
        if self._dirty:
            self.vectors[: self._dirty].zero_()
            self._dirty = 0
        if not any(map(attrgetter("sequence.injections"), spans)):
            return False
        first = used = 0
        for sequence, start, end in spans:
            for at, vectors in cast(Generation, sequence).injections:
                low = max(start, at)
                high = min(end, at + len(vectors))
                if low >= high:
                    continue
                piece = vectors[low - at : high - at]
                source = self._source[used : used + piece.numel()].view(piece.shape).copy_(piece)
                used += piece.numel()
                self._dirty = first + high - start
                self.vectors[first + low - start : self._dirty, : piece.shape[1]].copy_(source, non_blocking=True)
            first += end - start
        return bool(used)
