"""Runs a function that keeps no state on windows of several streams at once, from a graph by count and length."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from omnitriton.engine.graphs import Graphs, fit
from omnitriton.ops.device import Device

Window = tuple[Tensor, ...]  # each has a row for each frame
COUNTS = (16, 8, 4, 2, 1)


class WindowRunner:
    """Owns the graphs and their buffers. The code2wav stage's engine thread runs it.

    `work` takes a window's tensors as [count, length, ...], padded with zeros, and then the true lengths.

    `blank` is a window of one frame. A call has at most `most` frames, or else one window.
    """

    def __init__(
        self, device: Device, work: Callable[..., Tensor], blank: Window, lengths: list[int], most: int
    ) -> None:
        self._device = device
        self._work = work
        self._lengths = lengths
        self._most = most
        self._inputs = [part.new_zeros(max(most, *lengths), *part.shape[1:]) for part in blank]
        self._counts = device.zeros(COUNTS[0], dtype=torch.long) + 1
        self._outputs: dict[tuple[int, int], Tensor] = {}
        shapes = [(count, length) for count in COUNTS for length in lengths if self._fits(count, length)]
        self._graphs = Graphs(device, self._run, sorted(shapes, key=math.prod, reverse=True))
        self([tuple(part.expand(lengths[0], *part.shape[1:]) for part in blank)])

    def choose(self, lengths: Sequence[int]) -> list[int]:
        """Which of these windows make up one call with the first."""
        length = fit(lengths[0], self._lengths)
        alike = [at for at, each in enumerate(lengths) if each <= length]
        return alike[: next(count for count in COUNTS if count <= len(alike) and self._fits(count, length))]

    def __call__(self, windows: list[Window]) -> list[Tensor]:
        """The output's rows for each window's frames."""
        waiting = sorted(range(len(windows)), key=lambda at: -len(windows[at][0]))
        outputs: dict[int, Tensor] = {}
        while waiting:
            count = len(self.choose([len(windows[at][0]) for at in waiting]))
            batch = waiting[:count]
            waiting = waiting[count:]
            outputs.update(zip(batch, self._call([windows[at] for at in batch]), strict=True))
        return [outputs[at] for at in range(len(windows))]

    def _fits(self, count: int, length: int) -> bool:
        return count == 1 or count * length <= self._most

    def _call(self, windows: list[Window]) -> list[Tensor]:
        lengths = [len(window[0]) for window in windows]
        shape = len(windows), fit(max(lengths), self._lengths) if self._device.graphs else max(lengths)
        for padded, parts in zip(self._views(*shape), zip(*windows, strict=True), strict=True):
            for row, part in zip(padded.zero_(), parts, strict=True):
                row[: len(part)] = part
        self._counts[: len(lengths)].copy_(torch.tensor(lengths), non_blocking=True)
        self._graphs(shape)
        output = self._outputs[shape] if self._device.graphs else self._outputs.pop(shape)
        return [row[:length] for row, length in zip(output.clone(), lengths, strict=True)]

    def _views(self, count: int, length: int) -> list[Tensor]:
        return [flat[: count * length].unflatten(0, (count, length)) for flat in self._inputs]

    def _run(self, shape: tuple[int, int]) -> None:
        self._outputs[shape] = self._work(*self._views(*shape), self._counts[: shape[0]])
