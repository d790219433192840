"""A talker whose sample is a patch of continuous latents, which a small flow makes inside the step's graph."""

import numpy as np
import torch
from torch import Tensor

from omnitriton.engine.generation import STOP_TOKEN, Generation
from omnitriton.engine.model import Model
from omnitriton.engine.sequence import Row
from omnitriton.kernels.operands import Linear, SamplerColumn
from omnitriton.layers.decoder import Decoder
from omnitriton.stages.talker.prompt import NO_TEXT, Codes

ID_BITS = 0x7FFFFFFF


class LatentModel(Model):
    """Owns the weights, and each slot's latest frames. The talker's engine thread runs it.

    A latent travels as an id: its float32 bits but the last, so that it is never negative. So the engine overlaps
    steps, shares prefixes and computes a stream again just as it does with codes.

    A sample is whether to stop after it, and then a patch. A row is a text token, a mark that is positive for a patch,
    and a patch. The first sampler picks the stop, and the second's temperature scales the flow's noise.
    """

    samplers = 2

    def __init__(
        self, decoder: Decoder, words: Tensor, stop_head: Linear, patch: int, channels: int, history: int
    ) -> None:
        """A patch is that many frames of that many `channels`. The flow sees the `history` frames before it."""
        bans = torch.tensor([0, STOP_TOKEN], dtype=torch.int8, device=decoder.device.place)
        super().__init__(decoder, words, stop_head, bans)
        self.patch = patch
        self.channels = channels
        self.outputs = 1 + patch * channels
        self.parts = 1 + self.outputs
        self._history_frames = history
        self._no_patch = (0,) * self.outputs

    def text_rows(self, tokens: list[int]) -> list[Row]:
        """A negative token embeds to zeros, and may stand for an injected vector."""
        return [(token, *self._no_patch) for token in tokens]

    def patch_rows(self, samples: Codes) -> list[Row]:
        return [self.next_row(NO_TEXT, sample) for sample in samples]

    def next_row(self, conditioning: int, sample: list[int]) -> Row:
        return (NO_TEXT, 1 + sample[0], *sample[1:])

    def samples_of(self, frames: np.ndarray) -> Codes:
        """As if it had sampled these float32 frames, which fill whole patches."""
        ids = frames.reshape(-1, self.outputs - 1).view(np.int32) >> 1 & ID_BITS
        return np.pad(ids, ((0, 0), (1, 0))).tolist()

    def frames_of(self, samples: Codes) -> np.ndarray:
        """float32 [frames, channels]."""
        return (np.array(samples, np.int32)[:, 1:] << 1).view(np.float32).reshape(-1, self.channels)

    def allocate(self, slots: int) -> None:
        super().allocate(slots)
        self._history = self.device.zeros(slots + 1, self._history_frames, self.channels, dtype=torch.float32)

    def admit(self, generation: Generation) -> None:
        super().admit(generation)
        count = -(-self._history_frames // self.patch)
        latest = [list(row[1:]) for row in [*self.text_rows([NO_TEXT] * count), *generation.rows[-count:]]]
        frames = torch.from_numpy(self.frames_of(latest)[-self._history_frames :])
        self._history[generation.slot] = self.device.upload(frames)

    def sample_step(self, hidden: Tensor, sampler_rows: Tensor, out: Tensor) -> None:
        self.nearly_done.queue()
        self.sample(hidden, sampler_rows, out)
        slots = sampler_rows[:, 0, SamplerColumn.SLOT].long()
        history = self._history[slots]
        noise = self.device.ops.normal_noise(sampler_rows[:, 1], self.outputs - 1).view(-1, self.patch, self.channels)
        ids = self.solve(hidden, history.to(self.device.dtype), noise).view(torch.int32) >> 1 & ID_BITS
        out[:, 1:] = ids.flatten(1)
        self._history[slots] = torch.cat([history, (ids << 1).view(torch.float32)], 1)[:, self.patch :]

    def solve(self, hidden: Tensor, history: Tensor, noise: Tensor) -> Tensor:
        """The next patch. It and `noise` are float32 [rows, patch, channels]."""
        raise NotImplementedError

    def patches(self, ids: Tensor) -> Tensor:
        """[tokens, patch, channels] of a step's rows. Those of text and of padding are zeros."""
        latents = (ids[:, 2:].clamp(min=0) << 1).view(torch.float32)
        return latents.to(self.device.dtype).view(-1, self.patch, self.channels)

    def is_patch(self, ids: Tensor) -> Tensor:
        """[tokens, 1]."""
        return ids[:, 1:2] > 0
