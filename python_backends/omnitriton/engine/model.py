"""What the engine asks of an autoregressive model, and the plain language model that most are."""

import torch
from torch import Tensor

from omnitriton.engine.sequence import Row
from omnitriton.kernels.operands import Linear
from omnitriton.layers.decoder import Decoder


class Model:
    """A decoder between an embedding table and a head. A talker overrides `draw` to make a whole frame."""

    parts = 1  # ids in a row of input
    outputs = 1  # ids in a sample
    samplers = 1  # rows of `Generation.draws`

    def __init__(self, decoder: Decoder, table: Tensor, head: Linear, bans: Tensor, tap: int | None = None) -> None:
        self.decoder, self.table, self.head, self.device = decoder, table, head, decoder.device
        self.bans = bans  # [vocabulary] int8: 0, STOP_TOKEN or NEVER
        self.tap = tap  # the hidden state after this many layers is kept for every injected position

    @property
    def bytes_per_position(self) -> int:
        return self.decoder.bytes_per_position + (
            0 if self.tap is None else self.decoder.width * self.device.dtype.itemsize
        )

    def next_row(self, cue: int, sample: list[int]) -> Row:
        """It ends with the sample's ids, each plus a constant."""
        return tuple(sample)

    def allocate(self, slots: int) -> None:
        """Makes the per-sequence tables. Padding uses the slot after the last."""
        self.seen = self.device.zeros(slots + 1, len(self.bans), dtype=torch.int8)

    def draw(self, hidden: Tensor, draws: Tensor, out: Tensor) -> None:
        """From the last layer's output [rows, width] and `draws` [rows, samplers, settings], fills `out`."""
        ops = self.device.ops
        ops.sample(ops.linear(hidden, self.head, "logits"), draws[:, 0], self.seen, self.bans, out[:, 0], 0)
