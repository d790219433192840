"""Runs an audio encoder that takes a recording in chunks: those of many recordings in one call, from a graph."""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from omnitriton.engine.graphs import SlicedGraphs, buckets
from omnitriton.engine.input_buffers import InputBuffer
from omnitriton.kernels.operands import Segments
from omnitriton.layers import spectrogram
from omnitriton.layers.encoder import EncoderLayer, run_layers, segment_tiles
from omnitriton.ops.device import Device
from omnitriton.stages.encoder.batching import DRAIN, BatchQueue
from omnitriton.stages.shared_array import SharedArray
from omnitriton.stages.tasks import wait

GPU_ROWS = 2048  # the most that the layers take in one call
HOST_ROWS = 256  # the same on a CPU
GPU_FRAMES = 6400  # likewise the convolutions, whose activations are the largest
UNKNOWN = -1e4  # a peak that the call is to find


class AudioEncoder(Protocol):
    """Convolutions turn each chunk of a spectrogram into rows, and attention stays within a window of chunks."""

    device: Device
    mels: int
    output_width: int
    chunk_frames: int
    window_chunks: int
    trailing_zeros: int  # samples that its processor adds after a recording's end, before mirroring it
    layers: list[EncoderLayer]

    def frames(self, samples: int) -> int: ...

    def rows(self, frames: int) -> int: ...

    def positions(self, frames: int) -> int:
        """That a recording of this length takes in a prompt."""

    def embed(self, features: Tensor, frames: Tensor, extents: Tensor) -> Tensor:
        """[chunks, chunk_frames, mels] to [chunks, rows, width]. `extents` are of each one's longest fellow chunk."""

    def project(self, x: Tensor) -> Tensor:
        """The last layer's rows to the thinker's vectors."""


class Sound(NamedTuple):
    chunks: np.ndarray  # [chunks, samples]: overlapping views of the recording
    frames: int


class _Piece(NamedTuple):
    """Whole windows of one recording."""

    chunks: np.ndarray
    frames: int
    extent: int
    peak: float
    target: SharedArray
    positions: np.ndarray  # of its vectors in the target

    @property
    def size(self) -> int:
        return len(self.chunks)


class _Scan(NamedTuple):
    """A piece that is only searched for its peak."""

    chunks: np.ndarray
    frames: int
    peaks: list[float]

    @property
    def size(self) -> int:
        return len(self.chunks)


class AudioTower:
    """It owns the graphs and their buffers, which are all the memory that it uses however long a recording is.

    `cut` is for any thread. The rest runs on the engine thread.
    """

    def __init__(self, model: AudioEncoder) -> None:
        device = model.device
        self.model = model
        self._chunk_rows = model.rows(model.chunk_frames)
        self._chunk_positions = model.positions(model.chunk_frames)
        rows = GPU_ROWS if device.is_cuda else HOST_ROWS
        chunks = min(rows // self._chunk_rows, GPU_FRAMES // model.chunk_frames)
        self._piece_chunks = max(1, chunks // 2 // model.window_chunks) * model.window_chunks
        capacity = 2 * self._piece_chunks
        self._tile_rows = device.ops.segment_rows(self._chunk_rows * model.window_chunks)
        self._log_mel = spectrogram.LogMel(model.mels, device.place)
        self._samples = InputBuffer(device, capacity, spectrogram.span(model.chunk_frames), dtype=torch.float32)
        self._chunks = InputBuffer(device, capacity, 4, dtype=torch.float32)  # frames, extent, piece and peak
        self._tiles = InputBuffer(device, self._tile_count(capacity), 4, dtype=torch.int32)
        self._output = device.zeros(capacity * self._chunk_positions, model.output_width)
        self._received = device.pinned(*self._output.shape, dtype=device.dtype)
        self._graphs = SlicedGraphs(device, self._forward, buckets(capacity))
        self._pieces = BatchQueue(device, capacity, self._encode)
        self._scans = BatchQueue(device, capacity, self._scan)
        self.queues: list[BatchQueue] = [self._pieces, self._scans]

    def cut(self, samples: np.ndarray) -> Sound:
        model = self.model
        frames = model.frames(len(samples))
        count = -(-frames // model.chunk_frames)
        extended = np.pad(samples, (0, model.trailing_zeros)) if model.trailing_zeros else samples
        padded = spectrogram.centred(extended, count * model.chunk_frames)
        views = sliding_window_view(padded, spectrogram.span(model.chunk_frames))
        return Sound(views[:: model.chunk_frames * spectrogram.HOP], frames)

    async def encode(self, sound: Sound, target: SharedArray, positions: np.ndarray) -> None:
        """Its vectors go to these `positions` of `target`."""
        step = self._piece_chunks
        chunk_frames = self.model.chunk_frames
        starts = range(0, len(sound.chunks), step)
        parts = [
            (sound.chunks[at : at + step], min(sound.frames - at * chunk_frames, step * chunk_frames)) for at in starts
        ]
        peaks = [UNKNOWN]
        if len(parts) > 1:  # every piece is scaled by the loudest band of the whole
            await wait(self._scans.submit(_Scan(*part, peaks) for part in parts))
        extent = min(sound.frames, chunk_frames)
        peak = max(peaks)
        places = np.split(positions, [at * self._chunk_positions for at in starts[1:]])
        pieces = [_Piece(*part, extent, peak, target, own) for part, own in zip(parts, places, strict=True)]
        await wait(self._submit(pieces))

    def _submit(self, pieces: list[_Piece]) -> Future[None]:
        return self._pieces.submit(piece for piece in pieces if len(piece.positions))

    def _tile_count(self, chunks: int) -> int:
        return chunks * -(-self._chunk_rows // self._tile_rows)

    def _chunk_table(self, piece: _Piece | _Scan, *more: float) -> np.ndarray:
        table = np.zeros((piece.size, 4), np.float32)
        table[:, 0] = np.minimum(
            piece.frames - self.model.chunk_frames * np.arange(piece.size), self.model.chunk_frames
        )
        table[:, 1 : 1 + len(more)] = more
        return table

    def _scan(self, batch: list[_Scan]) -> Iterator[float]:
        self._samples.send([scan.chunks for scan in batch])
        self._chunks.send([self._chunk_table(scan) for scan in batch])
        sizes = [scan.size for scan in batch]
        peaks = self._spectrogram(sum(sizes))[2].to("cpu", non_blocking=True)
        yield DRAIN
        for scan, own in zip(batch, peaks.split(sizes), strict=True):
            scan.peaks.append(float(own.max()))

    def _encode(self, batch: list[_Piece]) -> Iterator[float]:
        *firsts, count = np.cumsum([0, *(piece.size for piece in batch)]).tolist()
        size = self._graphs.padded(count)
        window = self._chunk_rows * self.model.window_chunks
        windows = []
        for first, piece in zip(firsts, batch, strict=True):
            rows = self.model.rows(piece.frames)
            windows += [(first * self._chunk_rows + at, min(window, rows - at)) for at in range(0, rows, window)]
        self._samples.send([piece.chunks for piece in batch])
        self._chunks.send(
            [self._chunk_table(each, each.extent, at, each.peak) for at, each in enumerate(batch, 1)], size
        )
        self._tiles.send([segment_tiles(windows, self._tile_rows)], self._tile_count(size))
        yield from self._graphs.slices(count)
        used = count * self._chunk_positions
        self._received[:used].copy_(self._output[:used], non_blocking=True)
        yield DRAIN
        for first, piece in zip(firsts, batch, strict=True):
            piece.target.write(piece.positions, self._received[first * self._chunk_positions :][: len(piece.positions)])

    def _spectrogram(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """The logarithms, which of them lie past a recording's end, and each chunk's peak."""
        logs = self._log_mel(self._samples.device[:size])
        past = (torch.arange(logs.shape[1], device=logs.device) >= self._chunks.device[:size, :1])[..., None]
        searched = logs if self.model.trailing_zeros else logs.masked_fill(past, UNKNOWN)
        return logs, past, searched.amax((1, 2))

    def _forward(self, size: int) -> Iterator[float]:
        model = self.model
        frames, extents, pieces, given_peaks = self._chunks.device[:size].unbind(1)
        logs, past, peaks = self._spectrogram(size)
        peaks = torch.where(pieces[:, None] == pieces, peaks, UNKNOWN).amax(1).maximum(given_peaks)
        features = spectrogram.normalised(logs, peaks).masked_fill_(past, 0).to(model.device.dtype)
        x = model.embed(features, frames, extents).flatten(0, 1).contiguous()
        segments = Segments(self._tiles.device[: self._tile_count(size)], self._tile_rows)
        yield from run_layers(model.layers, x, segments, self._chunk_rows * model.window_chunks)
        self._output[: size * self._chunk_positions] = model.project(x)
