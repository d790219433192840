"""Reference clips to what the talker needs of them, in batches, from graphs by count and length."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omnitriton.engine.graphs import BucketedGraphs, fit
from omnitriton.families.qwen3_tts.config import CodecConfig, Config, SpeakerEncoder
from omnitriton.families.qwen3_tts.ecapa import EcapaTdnn
from omnitriton.families.qwen3_tts.mimi import MimiEncoder
from omnitriton.layers.weights import Weights
from omnitriton.stages.talker.spectrogram import BatchedLogMel

FFT = 1024
HOP = 256
BUCKETS = [64, 112, 160, 256, 384]  # frames of 80 ms, to which a batch's clips are padded
MOST_CLIPS = 8
MOST_FRAMES = 640  # in a batch, with its padding
MOST_CPU_FRAMES = 128  # there, a large batch only keeps its first clip waiting


class Reference(NamedTuple):
    embedding: np.ndarray  # [width] float32
    codes: np.ndarray  # [frames, groups] int16

    @property
    def nbytes(self) -> int:
        return self.embedding.nbytes + self.codes.nbytes


class ReferenceEncoder:
    """Owns the two encoders, their graphs and the buffers that those use. Only the clip encoder thread calls it.

    That thread shares the talker's interpreter, so a batch is four copies and one replay.
    """

    def __init__(self, weights: Weights, codec_weights: Weights, config: Config, codec: CodecConfig) -> None:
        device = replace(weights.device)  # with scratch memory of its own, since its graphs overlap the engine's
        speaker = config.speaker_encoder_config or SpeakerEncoder()
        groups = config.talker_config.num_code_groups
        self._device = device
        self._mel = BatchedLogMel(FFT, HOP, speaker.mel_dim, device.place)
        self._speaker = EcapaTdnn(weights / "speaker_encoder", speaker)
        self._mimi = MimiEncoder(codec_weights / "encoder", codec.encoder_config, groups, BUCKETS[-1])
        self._frame = self._mimi.samples_per_frame
        self._samples = device.zeros(MOST_FRAMES * self._frame, dtype=torch.float32)
        self._lengths = device.zeros(MOST_CLIPS, dtype=torch.long) + self._frame
        self._embeddings = device.zeros(MOST_CLIPS, speaker.enc_dim, dtype=torch.float32)
        self._codes = device.zeros(MOST_FRAMES, groups, dtype=torch.int16)
        self._host_samples = self._pinned_like(self._samples)
        self._host_lengths = self._pinned_like(self._lengths)
        self._host_embeddings = self._pinned_like(self._embeddings)
        self._host_codes = self._pinned_like(self._codes)
        self._graphs: dict[int, BucketedGraphs] = {}
        sizes = {count: [size for size in BUCKETS if count * size <= MOST_FRAMES] for count in range(1, MOST_CLIPS + 1)}
        for count in sorted(sizes, key=lambda count: -count * sizes[count][-1]):  # the others fit in its scratch memory
            self._graphs[count] = BucketedGraphs(device, partial(self._forward, count), sizes[count])
            device.release_unused()

    def choose(self, lengths: list[int]) -> list[int]:
        most = MOST_FRAMES if self._device.queues else MOST_CPU_FRAMES
        buckets = [fit(self._frames(length), BUCKETS) for length in lengths]
        chosen = [0]
        for at in range(1, len(lengths)):
            larger = [*chosen, at]
            if len(larger) <= MOST_CLIPS and len(larger) * max(buckets[each] for each in larger) <= most:
                chosen = larger
        return chosen

    def encode(self, clips: list[np.ndarray]) -> list[Reference]:
        count = len(clips)
        frames = [self._frames(len(clip)) for clip in clips]
        graphs = self._graphs[count]
        size = graphs.padded(max(frames))
        self._send(clips, size * self._frame)
        graphs(size)
        self._host_embeddings.copy_(self._embeddings, non_blocking=True)
        self._host_codes.copy_(self._codes, non_blocking=True)
        self._device.synchronize()
        embeddings = self._host_embeddings.numpy()
        codes = self._host_codes.numpy()
        return [Reference(embeddings[at].copy(), codes[at * size :][: frames[at]].copy()) for at in range(count)]

    def _pinned_like(self, like: Tensor) -> Tensor:
        return self._device.pinned(*like.shape, dtype=like.dtype)

    def _frames(self, samples: int) -> int:
        return -(-samples // self._frame)

    def _send(self, clips: list[np.ndarray], padded: int) -> None:
        used = len(clips) * padded
        for row, clip in zip(self._host_samples.numpy()[:used].reshape(-1, padded), clips, strict=True):
            row[: len(clip)] = clip
            row[len(clip) :] = 0
        self._host_lengths.numpy()[: len(clips)] = [len(clip) for clip in clips]
        self._samples[:used].copy_(self._host_samples[:used], non_blocking=True)
        self._lengths.copy_(self._host_lengths, non_blocking=True)

    def _forward(self, count: int, frames: int) -> None:
        samples = self._samples[: count * frames * self._frame].view(count, -1)
        lengths = self._lengths[:count]
        self._codes[: count * frames] = self._mimi(samples, lengths).flatten(0, 1)
        self._embeddings[:count] = self._speaker(self._mel(samples, lengths), lengths // self._mel.hop)
