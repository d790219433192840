"""Qwen2.5-Omni's encoder stage. Text to speak passes through it, on its way to the thinker."""

from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor
from transformers.models.qwen2_5_omni import modeling_qwen2_5_omni as modeling

from omnitriton.families.family import Family
from omnitriton.families.loading import open_weights, read_config
from omnitriton.families.media_encoder import MediaEncoder
from omnitriton.families.qwen2_5_omni.files import PROCESSORS
from omnitriton.families.towers import RATE, Towers
from omnitriton.messages import Body, Close, Open, Speech, Text
from omnitriton.worker import Job, Port, Worker


class ChunkedTowers(Towers):
    kinds = modeling.Qwen2_5OmniAudioEncoder, modeling.Qwen2_5OmniVisionEncoder
    pairs_markers = True

    def spectrogram(self, samples: np.ndarray) -> tuple[Tensor, int]:
        """The processor would pad a sound to five minutes, or cut it there. One window of zeros gives the same."""
        extractor = self.processor.feature_extractor
        padded, frames = np.pad(samples, (0, extractor.n_fft)), -(-len(samples) // extractor.hop_length)
        inputs = extractor(padded, sampling_rate=RATE, padding="longest", truncation=False, return_tensors="pt")
        return inputs["input_features"][0, :, :frames], (frames + 1) // 4

    def times(self, exact: Tensor) -> Tensor:
        return exact.floor()

    def order(self, seen: Tensor, heard: Tensor) -> Tensor:
        """Two seconds of patches, then those two seconds of sound."""
        size = int(self.config.position_id_per_seconds * self.config.seconds_per_chunk)
        patches, sounds = (self.processor.get_chunked_index(times.tolist(), size) for times in (seen, heard))
        order: list[int] = []
        for shown, (start, end) in zip_longest(patches, sounds, fillvalue=(0, 0)):
            order += [*range(*shown), *range(len(seen) + start, len(seen) + end)]
        return torch.tensor(order)


class _Encoder(MediaEncoder):
    def open(self, port: Port, opening: Open) -> Job:
        if not isinstance(opening, Speech):
            return super().open(port, opening)
        port.forward(opening)
        if not opening.live:
            port.finish()
        return _Relay(port)


class _Relay(Job):
    def __init__(self, port: Port) -> None:
        self._port = port

    def feed(self, body: Body) -> None:
        if isinstance(body, Text):
            self._port.forward(body)
        elif isinstance(body, Close):
            self._port.finish()


def encoder(family: Family) -> Worker:
    config, weights = read_config(family.checkpoint), open_weights(family.checkpoint, family.settings)
    return _Encoder(family, ChunkedTowers(weights, config.thinker_config, PROCESSORS.read(family.checkpoint, config)))
