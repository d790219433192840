"""Solves a flow for windows of several streams and of any lengths in one call, from a graph by their total blocks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omnitriton.engine.graphs import BucketedGraphs, counts_up_to
from omnitriton.engine.input_buffers import InputBuffer
from omnitriton.kernels.operands import Block
from omnitriton.layers.mel_dit import MelDiT
from omnitriton.ops.device import Device

Embed = Callable[[Tensor, Tensor, Tensor, int], Tensor]  # as `FlowCodec.embed`


class FlowWindow(NamedTuple):
    """The frames that follow its `pages`."""

    path: Tensor  # [frames, evaluations + 1, mels]: see `Solver`
    conditions: Tensor  # [frames, 2, width]
    known: int  # its first blocks that have been solved before
    pages: Sequence[int] = ()
    keep: Sequence[int] = ()  # the pages that its first blocks are to be written to


class FlowRunner:
    """Owns the graphs and their buffers. The code2wav stage's engine thread runs it."""

    def __init__(self, device: Device, dit: MelDiT, embed: Embed, most_blocks: int, most_pages: int) -> None:
        """`most_blocks` are in a call, and `most_pages` before one window."""
        shape = dit.shape
        self._dit = dit
        self._embed = embed
        self._size = shape.block
        self._path = device.zeros(most_blocks * shape.block, len(dit.solver.times) + 1, shape.mels)
        self._conditions = device.zeros(most_blocks * shape.block, 2, shape.width)
        self._blocks = InputBuffer(device, most_blocks, Block.PAGES + most_pages, dtype=torch.int32)
        self._graphs = BucketedGraphs(device, self._solve, counts_up_to(most_blocks, smallest=1, fineness=6))

    def blocks(self, frames: int) -> int:
        return -(-frames // self._size)

    def __call__(self, windows: list[FlowWindow]) -> list[Tensor]:
        """Their paths, filled in. Those hold until the next call."""
        rows = [self._describe(window) for window in windows]
        count = self._graphs.padded(sum(map(len, rows)))
        self._blocks.send(rows, count)
        self._path[: count * self._size].zero_()
        self._conditions[: count * self._size].zero_()
        paths = []
        first = 0
        for window, own_rows in zip(windows, rows, strict=True):
            frames = slice(first, first + len(window.path))
            paths.append(self._path[frames].copy_(window.path))
            self._conditions[frames] = window.conditions
            first += len(own_rows) * self._size
        self._graphs(count)
        return paths

    def _describe(self, window: FlowWindow) -> np.ndarray:
        cached = len(window.pages)
        rows = np.zeros((self.blocks(len(window.path)), self._blocks.device.shape[1]), np.int32)
        rows[:, Block.INDEX] = range(cached, cached + len(rows))
        rows[:, Block.CACHED] = cached
        rows[:, Block.LENGTH] = cached * self._size + len(window.path)
        rows[: window.known, Block.KNOWN] = 1
        rows[: len(window.keep), Block.KEEP] = window.keep
        rows[:, Block.LAST_PAGE] = window.pages[-1] if cached else 0
        rows[:, Block.PAGES : Block.PAGES + cached] = window.pages
        return rows

    def _solve(self, count: int) -> None:
        path = self._path[: count * self._size].unflatten(0, (count, -1))
        conditions = self._conditions[: count * self._size].unflatten(0, (count, -1))
        blocks = self._blocks.device[:count]
        self._dit.solve(lambda point, at: self._embed(point, conditions, blocks, at), path, blocks)
