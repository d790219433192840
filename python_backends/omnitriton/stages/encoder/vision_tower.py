"""Runs a vision encoder. Small frames of many requests share a graph; a large one goes a slice of a layer at a time."""

from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from omnitriton.engine.graphs import SlicedGraphs, buckets
from omnitriton.engine.input_buffers import InputBuffer
from omnitriton.kernels.operands import Segments
from omnitriton.layers.encoder import EncoderLayer, segment_tiles
from omnitriton.ops.device import Device
from omnitriton.stages.encoder.batching import DRAIN, GPU_TURN, BatchQueue
from omnitriton.stages.shared_array import SharedArray
from omnitriton.stages.tasks import wait

GPU_PATCHES = 4096  # in a call that frames share
HOST_PATCHES = 1024  # the same on a CPU
MOST_FRAMES = 16  # this and the next bound the tiles of such a call
PATCHES_A_TILE = 32
MEDIUM = 4  # times a call's patches: such a frame has a queue of its own, so that it does not wait for the largest
WIDEST = 2  # times a call's patches: the rows of a large frame that are worked on at a time


class VisionEncoder(Protocol):
    """A *cell* is a square of patches that becomes one position of the prompt."""

    device: Device
    patch: int  # pixels on a side
    merge: int  # patches on a cell's side
    frames: int  # of a video, in one patch
    output_width: int
    layers: list[EncoderLayer]
    outputs: list[tuple[int, Callable[[Tensor], Tensor]]]  # for each depth of `Media.vectors`, a layer and its merger
    window: int | None  # cells on the side of a square that attention stays within
    full_layers: list[int]  # in which it does not

    def embed(self, pixels: Tensor, places: Tensor) -> Tensor:
        """From normalised patches, and for each its row and column, and its frame's rows and columns."""


class Frame(NamedTuple):
    """A picture, or those frames of a video that share patches. Its cells are in the order of their windows."""

    pixels: np.ndarray  # [patches, channels * frames * patch * patch] uint8
    places: np.ndarray  # [patches, 4]
    windows: list[int]  # patches in each
    cells: np.ndarray  # each one's index when they are read row by row


class _Piece(NamedTuple):
    frame: Frame
    target: SharedArray
    positions: np.ndarray  # of its cells in the target
    size: int  # its patches, or more if it takes more than their share of a call's tiles


class VisionTower:
    """It owns the graphs and their buffers. Beyond those it holds two frames' activations at most.

    `cut` is for any thread. The rest runs on the engine thread.
    """

    def __init__(
        self,
        model: VisionEncoder,
        mean: list[float],
        deviation: list[float],
        rotary: bool = True,
        output_positions: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """`output_positions` gives what is added to each cell's output, from its first patch's place."""
        self._output_positions = output_positions
        device = model.device
        self.model = model
        self._rotary = rotary
        capacity = GPU_PATCHES if device.is_cuda else HOST_PATCHES
        self._capacity = capacity
        self._cell = model.merge**2
        values = 3 * model.frames * model.patch**2
        self._mean = (255 * torch.tensor(mean)).repeat_interleave(values // 3).to(device.place)
        self._deviation = (255 * torch.tensor(deviation)).repeat_interleave(values // 3).to(device.place)
        half = len(model.layers[0].attention_norm.gain) // model.layers[0].heads // 2
        self._rates = (1e4 ** -(torch.arange(0, half, 2) / half)).to(device.place)
        self._frame_tile = device.ops.segment_rows(capacity)
        self._window_tile = device.ops.segment_rows((model.window or 0) ** 2 * self._cell)
        self._pixels = InputBuffer(device, capacity, values, dtype=torch.uint8)
        self._places = InputBuffer(device, capacity, 4, dtype=torch.int32)
        self._frame_tiles = InputBuffer(device, self._frame_tile_count(capacity), 4, dtype=torch.int32)
        self._window_tiles = InputBuffer(device, capacity // PATCHES_A_TILE, 4, dtype=torch.int32)
        self._output = device.zeros(capacity // self._cell, len(model.outputs), model.output_width)
        self._received = device.pinned(*self._output.shape, dtype=device.dtype)
        self._graphs = SlicedGraphs(device, self._forward, buckets(capacity, capacity // 16))
        self.queues: list[BatchQueue] = [
            BatchQueue(device, capacity, self._encode_small),
            BatchQueue(device, 0, self._encode_large),
            BatchQueue(device, 0, self._encode_large),
        ]

    def cut(self, frames: np.ndarray) -> Frame:
        """From [1 or `model.frames`, height, width, 3], whose sides are whole cells."""
        patch = self.model.patch
        merge = self.model.merge
        window = self.model.window
        rows, columns = (side // (patch * merge) for side in frames.shape[1:3])
        grid = torch.from_numpy(frames).expand(self.model.frames, -1, -1, -1)
        grid = grid.reshape(-1, rows, merge, patch, columns, merge, patch, 3).permute(1, 4, 2, 5, 7, 0, 3, 6)
        pixels = grid.reshape(rows * columns, -1).numpy()
        cells = np.arange(rows * columns)
        windows = [rows * columns * self._cell]
        if window:
            owners = cells // columns // window * columns + cells % columns // window
            cells = owners.argsort(kind="stable")
            windows = (np.unique(owners, return_counts=True)[1] * self._cell).tolist()
            pixels = pixels[cells]
        within = np.arange(self._cell)
        places = np.empty((len(cells), self._cell, 4), np.int32)
        places[..., 0] = (cells // columns * merge)[:, None] + within // merge
        places[..., 1] = (cells % columns * merge)[:, None] + within % merge
        places[..., 2:] = rows * merge, columns * merge
        return Frame(pixels.reshape(len(cells) * self._cell, -1), places.reshape(-1, 4), windows, cells)

    async def encode(self, frames: list[Frame], target: SharedArray, positions: np.ndarray) -> None:
        """The frames are of one size. Their vectors go to these `positions` of `target`."""
        places = np.split(positions, len(frames))
        window_tiles = sum(-(-count // self._window_tile) for count in frames[0].windows) * bool(self.model.window)
        size = max(len(frames[0].pixels), self._capacity // MOST_FRAMES, window_tiles * PATCHES_A_TILE)
        pieces = [_Piece(frame, target, own[frame.cells], size) for frame, own in zip(frames, places, strict=True)]
        kind = (size > self._capacity) + (size > MEDIUM * self._capacity)
        await wait(self.queues[kind].submit(pieces))

    def _frame_tile_count(self, patches: int) -> int:
        return patches // self._frame_tile + MOST_FRAMES

    def _encode_small(self, batch: list[_Piece]) -> Iterator[float]:
        frames = [piece.frame for piece in batch]
        sizes = [len(frame.pixels) for frame in frames]
        size = self._graphs.padded(sum(sizes))
        self._pixels.send([frame.pixels for frame in frames])
        self._places.send([frame.places for frame in frames], size)
        self._frame_tiles.send([segment_tiles(_runs(sizes), self._frame_tile)], self._frame_tile_count(size))
        if self.model.window:
            windows = _runs([count for frame in frames for count in frame.windows])
            self._window_tiles.send([segment_tiles(windows, self._window_tile)], len(self._window_tiles.device))
        yield from self._graphs.slices(size)
        received = yield from self._receive(self._output[: sum(sizes) // self._cell])
        for piece, vectors in zip(batch, received.split([count // self._cell for count in sizes]), strict=True):
            self._write(piece.target, piece.positions, vectors)

    def _forward(self, size: int) -> Iterator[float]:
        model = self.model
        places = self._places.device[:size]
        x = self._embed(self._pixels.device[:size], places)
        rope = self._rope(places)
        frames = Segments(self._frame_tiles.device[: self._frame_tile_count(size)], self._frame_tile)
        windows = Segments(self._window_tiles.device, self._window_tile)
        for index, layer in enumerate(model.layers):
            layer(x, windows if self._is_windowed(index) else frames, rope)
            self._merge(index, x, places, self._output[: size // self._cell])
            yield layer.flops(size, size)

    def _encode_large(self, batch: list[_Piece]) -> Iterator[float]:
        """Every slice of queries sees all the frame's keys, so the result is that of the whole."""
        [piece] = batch
        model = self.model
        device = model.device
        frame = piece.frame
        step = WIDEST * self._capacity
        places = device.upload(torch.from_numpy(frame.places))
        pixels = torch.from_numpy(frame.pixels).to(device.place)
        x = torch.cat([self._embed(*parts) for parts in zip(pixels.split(step), places.split(step), strict=True)])
        del pixels
        rope = self._rope(places)
        output = device.empty(len(frame.cells), *self._output.shape[1:])
        slices = {False: self._slices([len(x)], self._frame_tile)}
        if model.window:
            slices[True] = self._slices(frame.windows, self._window_tile)
        for index, layer in enumerate(model.layers):
            windowed = self._is_windowed(index)
            q, k, v = layer.project(x, rope).unbind(1)
            for rows, segments in slices[windowed]:
                layer.finish(x[rows], device.ops.segment_attention(q[rows], k, v, segments))
                self._merge(index, x[rows], places[rows], output[rows.start // self._cell : rows.stop // self._cell])
                yield layer.flops(rows.stop - rows.start, frame.windows[0] if windowed else len(x))
            del q, k, v
        for at in range(0, len(output), len(self._received)):
            vectors = yield from self._receive(output[at : at + len(self._received)])
            self._write(piece.target, piece.positions[at : at + len(vectors)], vectors)
            yield GPU_TURN

    def _slices(self, counts: list[int], tile_rows: int) -> list[tuple[slice, Segments]]:
        """Runs of whole tiles, each with its queries counted from its own start."""
        step = WIDEST * self._capacity
        tile_rows = min(tile_rows, step)
        tiles = segment_tiles(_runs(counts), tile_rows)
        found = []
        for own in np.split(tiles, np.flatnonzero(np.diff(tiles[:, 0] // step)) + 1):
            rows = slice(int(own[0, 0]), int(own[-1, 0] + own[-1, 1]))
            own[:, 0] -= rows.start
            found.append((rows, Segments(self.model.device.upload(torch.from_numpy(own)), tile_rows)))
        return found

    def _is_windowed(self, layer: int) -> bool:
        return bool(self.model.window) and layer not in self.model.full_layers

    def _embed(self, pixels: Tensor, places: Tensor) -> Tensor:
        return self.model.embed((pixels - self._mean).div_(self._deviation).to(self.model.device.dtype), places)

    def _rope(self, places: Tensor) -> Tensor | None:
        """Half of a head's pairs turn with the row, and half with the column."""
        if not self._rotary:
            return None
        angles = (places[:, :2, None] * self._rates).flatten(1)
        return torch.stack([angles.cos(), angles.sin()], 1)

    def _merge(self, layer: int, x: Tensor, places: Tensor, output: Tensor) -> None:
        for depth, (source, merge) in enumerate(self.model.outputs):
            if source == layer:
                output[:, depth] = merge(x)
                if self._output_positions:
                    output[:, depth] += self._output_positions(places[:: self._cell])

    def _receive(self, vectors: Tensor) -> Generator[float, None, Tensor]:
        received = self._received[: len(vectors)].copy_(vectors, non_blocking=True)
        yield DRAIN
        return received

    def _write(self, target: SharedArray, positions: np.ndarray, vectors: Tensor) -> None:
        if self.model.window:  # back to the order of the prompt, in which they take few writes
            order = positions.argsort()
            positions = positions[order]
            vectors = vectors[torch.from_numpy(order)]
        target.write(positions, vectors)


def _runs(counts: list[int]) -> list[tuple[int, int]]:
    return list(zip(np.cumsum([0, *counts]).tolist(), counts, strict=False))
