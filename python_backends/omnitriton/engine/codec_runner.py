"""Runs a streaming codec: chunks of many streams and of any lengths in one call, from a graph by total frames."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omnitriton.engine.graphs import BucketedGraphs, buckets
from omnitriton.engine.input_buffers import StepInputs
from omnitriton.engine.scheduler import pages_for
from omnitriton.kernels.operands import PAGE, Frame
from omnitriton.layers.decoder import Decoder
from omnitriton.ops.device import Device

LONGEST_CHUNK = 56  # frames of one stream in one call


class Codec:
    """Owns a codec's weights and each slot's state. Frames are embedded, may go through a transformer with a sliding
    window, and become samples.

    `codes` is int32 [frames, groups]: each code plus `codebook` for each group before its own, or the bits of float32
    latents. `frames` places each in its stream, by the columns of `Frame`.
    """

    device: Device
    groups: int
    codebook = 0  # none where frames are latents
    samples_per_frame: int
    skip = 0  # samples at a stream's start that are not played
    transformer: Decoder | None = None
    longest_chunk = LONGEST_CHUNK
    slot_bytes = 0  # of state outside the transformer, where that is large

    def embed(self, codes: Tensor, frames: Tensor) -> Tensor:
        raise NotImplementedError

    def synthesise(self, hidden: Tensor, codes: Tensor, frames: Tensor) -> Tensor:
        """float32 [frames, samples_per_frame]. `hidden` has not been through the transformer's final norm."""
        raise NotImplementedError


class Chunk(NamedTuple):
    slot: int  # holds the stream's state from call to call; position 0 starts it afresh
    position: int
    codes: np.ndarray  # [frames, groups] integers, as a codec's `codes` before any offset


def ring_pages(window: int) -> int:
    """Pages that a stream's keys and values circle through."""
    return pages_for(window + LONGEST_CHUNK) + 1


class CodecRunner:
    """Owns every slot's attention cache, and the graphs. The stage's engine thread runs it.

    Only with `primes` does it capture graphs for `prime`.
    """

    def __init__(self, codec: Codec, slots: int, primes: bool = False) -> None:
        self.codec = codec
        self._device = codec.device
        self._slots = slots
        self.most_frames = 256 if self._device.is_cuda else 32
        transformer = codec.transformer
        self._window = (transformer and transformer.heads.window) or 1
        self._ring = ring_pages(self._window)
        self._cache = transformer.new_cache(slots * self._ring * PAGE) if transformer else []
        self._tile_tokens = min(self._device.ops.tile_tokens(transformer.heads), 32) if transformer else 32
        most = self.most_frames
        self._step_inputs = StepInputs(
            self._device, most, most, most * self._ring + 1, codes=(most, codec.groups), frames=(most, len(Frame))
        )
        self._pcm = self._device.zeros(most, codec.samples_per_frame, dtype=torch.int16)
        self._received = self._device.pinned(most, codec.samples_per_frame, dtype=torch.int16)
        self._offsets = np.arange(codec.groups) * codec.codebook
        self._describe([])
        self._decoding = BucketedGraphs(self._device, self._decode, buckets(most))
        self._priming = BucketedGraphs(self._device, self._prime, [most // 4, most] if primes else [])
        self.run([Chunk(0, 0, np.zeros((1, codec.groups), np.int16))])
        self._device.release_unused()

    def run(self, chunks: list[Chunk]) -> list[bytes]:
        """16-bit PCM for each chunk. Together they have at most `most_frames`, and no two share a slot."""
        self._device.activate()
        ends = np.cumsum([len(chunk.codes) for chunk in chunks]).tolist()
        self._describe(chunks)
        self._decoding(ends[-1])
        self._received[: ends[-1]].copy_(self._pcm[: ends[-1]], non_blocking=True)
        self._device.synchronize()
        pcm = self._received.numpy()
        skip = self.codec.skip
        rate = self.codec.samples_per_frame
        return [
            pcm[end - len(chunk.codes) : end].ravel()[max(0, skip - chunk.position * rate) :].tobytes()
            for chunk, end in zip(chunks, ends, strict=True)
        ]

    def prime(self, chunks: list[Chunk]) -> None:
        """As `run`, without the vocoder, which is nearly all of the cost.

        A stream's samples are right again once its vocoder's receptive field has gone through `run`.
        """
        self._device.activate()
        self._describe(chunks)
        self._priming(sum(len(chunk.codes) for chunk in chunks))
        self._device.synchronize()  # the next call writes over this one's description

    def _describe(self, chunks: list[Chunk]) -> None:
        host = self._step_inputs.host
        runs = []
        first = 0
        pages: list[int] = []
        host["frames"][:] = 0  # padding ends no chunk, so it leaves slot 0 as it is
        for slot, position, codes in chunks:
            count = len(codes)
            oldest = max(0, position - self._window + 1) // PAGE
            runs.append((position, position + count, len(pages) - oldest))
            pages += [slot * self._ring + page % self._ring for page in range(oldest, pages_for(position + count))]
            host["codes"][first : first + count] = codes + self._offsets
            host["frames"][first : first + count] = [(slot, at, position + at, at == count - 1) for at in range(count)]
            first += count
        self._step_inputs.send(runs, np.array(pages, np.int32), self._tile_tokens)

    def _decode(self, size: int) -> None:
        inputs = self._step_inputs.device
        samples = self.codec.synthesise(self._transform(size), inputs["codes"][:size], inputs["frames"][:size])
        self._pcm[:size] = (samples.clamp_(-1, 1) * 32767).round_()

    def _prime(self, size: int) -> None:
        self._transform(size)

    def _transform(self, size: int) -> Tensor:
        codec = self.codec
        inputs = self._step_inputs.device
        frames = inputs["frames"][:size]
        vectors = codec.embed(inputs["codes"][:size], frames)
        if not codec.transformer:
            return vectors
        layout = self._step_inputs.layout(size, self._slots, self._tile_tokens)
        rope = codec.transformer.rotary(frames[:, Frame.POSITION, None].float().expand(-1, 3))
        return codec.transformer(vectors, rope, self._cache, layout)
