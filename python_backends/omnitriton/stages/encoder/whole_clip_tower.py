"""Runs an audio encoder in which all of a long clip attends to itself. That has no fixed size, and so no graph."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omnitriton.kernels.operands import Segments
from omnitriton.layers import spectrogram
from omnitriton.layers.encoder import EncoderLayer, run_layers, segment_tiles
from omnitriton.ops.device import Device
from omnitriton.stages.encoder.audio_tower import Sound
from omnitriton.stages.encoder.batching import DRAIN, BatchQueue
from omnitriton.stages.shared_array import SharedArray
from omnitriton.stages.tasks import wait

SHARED_FRAMES = 6000  # in a call that short clips share


class WholeClipEncoder:
    device: Device
    mels: int
    longest: int  # frames, beyond which a recording is cut into clips
    layers: list[EncoderLayer]

    def frames(self, samples: int) -> int:
        return samples // spectrogram.HOP

    def positions(self, frames: int) -> int:
        """That a recording of this length takes in a prompt."""
        raise NotImplementedError

    def embed(self, features: Tensor) -> Tensor:
        """From [frames, mels] to the first layer's rows."""
        raise NotImplementedError

    def project(self, x: Tensor) -> Tensor:
        """The last layer's rows to the thinker's vectors."""
        raise NotImplementedError


class _Clip(NamedTuple):
    samples: np.ndarray
    size: int  # its frames
    target: SharedArray
    positions: np.ndarray  # of its vectors in the target


class WholeClipTower:
    """`cut` is for any thread. The rest runs on the engine thread, a layer at a time."""

    def __init__(self, model: WholeClipEncoder) -> None:
        self._model = model
        self._log_mel = spectrogram.LogMel(model.mels, model.device.place)
        self._tile_rows = model.device.ops.segment_rows(model.longest)
        self.queues: list[BatchQueue] = [BatchQueue(model.device, room, self._encode) for room in (SHARED_FRAMES, 0)]

    def cut(self, samples: np.ndarray) -> Sound:
        frames = self._model.frames(len(samples))
        return Sound(spectrogram.centred(samples, frames)[None], frames)

    async def encode(self, sound: Sound, target: SharedArray, positions: np.ndarray) -> None:
        """Its vectors go to these `positions` of `target`."""
        model = self._model
        clips = []
        for at in range(0, sound.frames, model.longest):
            frames = min(model.longest, sound.frames - at)
            samples = sound.chunks[0, at * spectrogram.HOP :][: spectrogram.span(frames)]
            clips.append(_Clip(samples, frames, target, positions[model.positions(at) : model.positions(at + frames)]))
        await wait(self.queues[sound.frames > SHARED_FRAMES].submit(clips))

    def _encode(self, batch: list[_Clip]) -> Iterator[float]:
        model = self._model
        rows = [model.embed(self._features(clip)) for clip in batch]
        counts = [*map(len, rows)]
        runs = zip(np.cumsum([0, *counts]).tolist(), counts, strict=False)
        tiles = model.device.upload(torch.from_numpy(segment_tiles(runs, self._tile_rows)))
        x = torch.cat(rows)
        yield from run_layers(model.layers, x, Segments(tiles, self._tile_rows), max(counts))
        vectors = [model.project(own).to("cpu", non_blocking=True) for own in x.split(counts)]
        yield DRAIN
        for clip, own in zip(batch, vectors, strict=True):
            clip.target.write(clip.positions, own)

    def _features(self, clip: _Clip) -> Tensor:
        device = self._model.device
        logs = self._log_mel(device.upload(torch.from_numpy(clip.samples))[None])
        return spectrogram.normalised(logs, logs.amax((1, 2)))[0].to(device.dtype)
