"""What the engine asks of an autoregressive model, and the plain language model that most are."""

import numpy as np
import torch
from torch import Tensor

from omnitriton.engine.generation import Generation
from omnitriton.engine.sequence import Row
from omnitriton.kernels.operands import Draw, Linear
from omnitriton.layers.decoder import Decoder


class Model:
    """A decoder between an embedding table and a head. A talker overrides `draw` to make a whole frame."""

    parts = 1  # ids in a row of input
    outputs = 1  # ids in a sample
    samplers = 1  # rows of `Generation.draws`
    takes_vectors = False  # see `Generation.vectors`
    state_width = 0  # of what `state` keeps for every position

    def __init__(self, decoder: Decoder, table: Tensor, head: Linear, bans: Tensor, tap: int | None = None) -> None:
        self.decoder, self.table, self.head, self.device = decoder, table, head, decoder.device
        self.bans = bans  # [vocabulary] int8: 0, STOP_TOKEN or NEVER
        self.tap = tap  # the hidden state after this many layers is kept for every injected position
        self.nearly_done = self.device.signal(in_graphs=True)

    @property
    def bytes_per_position(self) -> int:
        kept = self.state_width + (0 if self.tap is None else self.decoder.width)
        return self.decoder.bytes_per_position + kept * self.device.dtype.itemsize

    def next_row(self, cue: int, sample: list[int]) -> Row:
        """It ends with the sample's ids, each plus a constant."""
        return tuple(sample)

    def state(self, ids: Tensor, hidden: Tensor) -> Tensor:
        """From a step's rows and its last layer's output, [tokens, state_width]."""
        raise NotImplementedError

    def admit(self, generation: Generation) -> None:
        """Fills its slot of the per-sequence tables."""
        if generation.draws.view(np.float32)[0, Draw.PENALTY] != 1:
            seen = self.seen[generation.slot].zero_()
            if generation.history:
                seen[torch.tensor(generation.history, device=seen.device)] = 1

    def allocate(self, slots: int) -> None:
        """Makes the per-sequence tables. Padding uses the slot after the last."""
        self.seen = self.device.zeros(slots + 1, len(self.bans), dtype=torch.int8)

    def draw(self, hidden: Tensor, draws: Tensor, out: Tensor) -> None:
        """From the last layer's output [rows, width] and `draws` [rows, samplers, settings], fills `out`.

        It queues `nearly_done` once, where the host should begin to plan the next step.
        """
        self.nearly_done.queue()
        self.sample(hidden, draws, out)

    def sample(self, hidden: Tensor, draws: Tensor, out: Tensor) -> None:
        ops = self.device.ops
        ops.sample(ops.linear(hidden, self.head, "logits"), draws[:, 0], self.seen, self.bans, out[:, 0], 0)
