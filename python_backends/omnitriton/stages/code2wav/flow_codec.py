"""What a family gives the code2wav stage of a flow: its DiT, its vocoder, its voices and its chunks' sizes."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from omnitriton.layers.mel_dit import MelDiT
from omnitriton.ops.device import Device
from omnitriton.protocol.messages import Code2WavRequest


class Chunking(NamedTuple):
    """The flow's sizes are in codes. All but the first two are whole blocks of its attention."""

    first: int  # the fewest in the first chunk, which ends with a block
    peek: int  # that the last code's condition reads
    smallest: int  # a later chunk is half of what came before it, within these two
    largest: int
    history: int  # before a chunk, besides all of the prompt
    ahead: int  # solved after a chunk as its context, and then again with the next
    longest_prompt: int
    vocoder_history: int  # in frames of the spectrogram, like the next
    vocoder_delay: int  # held back until what follows them is final
    call: int  # frames that a GPU solves at once: enough to fill it, and soon over


class Voice:
    """What a family knows of one stream. `start` and `end` count frames of the spectrogram, from the prompt's first."""

    digest = b""  # of all that its prompt's frames depend on, besides the codes

    def spoken(self, codes: list[int]) -> list[int]:
        """Those of the talker's latest codes that are to be decoded."""
        return codes

    def conditions(self, codes: list[int], start: int, end: int) -> Tensor:
        """From all the codes so far, their part of the DiT's input [frames, 2, width]: guided, and free."""
        raise NotImplementedError

    def noise(self, start: int, end: int) -> Tensor:
        raise NotImplementedError

    def features(self, mel: Tensor, position: int, played: slice) -> Tensor:
        """The vocoder's input for a window that starts `position` frames after the prompt."""
        return mel


class FlowCodec:
    device: Device
    dit: MelDiT
    chunking: Chunking
    codebook: int
    frames_per_code: int
    of_point: Tensor  # [width, mels]: the part of the DiT's input layer that takes the solver's point
    features: int  # in a frame of the vocoder's input

    def voice(self, opening: Code2WavRequest) -> Voice:
        raise NotImplementedError

    def allocate(self, pages: int) -> None:
        """Only for a flow in which no block of a prompt depends on what follows."""
        self.dit.allocate(pages)

    def embed(self, point: Tensor, conditions: Tensor, blocks: Tensor, evaluation: int) -> Tensor:
        """The DiT's input [2 * blocks, frames, width]: guided, and then free. `blocks` has a `Block` for each."""
        return (conditions.movedim(2, 0) + F.linear(point, self.of_point)).flatten(0, 1).contiguous()

    def vocode(self, features: Tensor, lengths: Tensor) -> Tensor:
        """[batch, frames, samples in a frame], from -1 to 1."""
        raise NotImplementedError
