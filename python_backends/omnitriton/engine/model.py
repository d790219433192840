"""What the engine asks of an autoregressive model, and the plain language model that most are."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from omnitriton.engine.generation import Generation
from omnitriton.engine.sequence import Row
from omnitriton.kernels.operands import Layout, Linear, SamplerColumn
from omnitriton.layers.decoder import Decoder


class Model:
    """Owns the weights and the per-sequence tables. The stage's engine thread runs it.

    A decoder between an embedding table and a head. A talker overrides `sample_step` to make a whole frame.
    """

    parts = 1  # ids in a row of input
    outputs = 1  # ids in a sample
    samplers = 1  # rows of `Generation.sampler_rows`
    takes_vectors = False  # see `Generation.vectors`
    state_width = 0  # of what `state` keeps for every position
    tap: int | None = None  # the hidden state after this many layers is kept for every injected position
    steps = 1  # that a `MultiStepEngine` takes at a time
    cross_attends = False  # see `Generation.encoder_slot`
    has_routers = False  # see `Generation.routers`
    injection_depth = 0  # the most vectors that an `Injection` may have for one position

    def __init__(self, decoder: Decoder, table: Tensor, head: Linear, bans: Tensor) -> None:
        self.decoder = decoder
        self.table = table
        self.head = head
        self.device = decoder.device
        self.bans = bans  # [vocabulary] int8: 0, STOP_TOKEN or NEVER
        self.nearly_done = self.device.signal(in_graphs=True)

    @property
    def bytes_per_position(self) -> int:
        kept = self.state_width + (0 if self.tap is None else self.decoder.width)
        return self.decoder.bytes_per_position + kept * self.device.dtype.itemsize

    @property
    def hidden_width(self) -> int:
        """Of what `forward` gives."""
        return self.decoder.width

    def forward(self, ids: Tensor, layers: Callable[[Tensor], Tensor], rope: Tensor, layout: Layout) -> Tensor:
        """From a step's rows to what `sample_step` takes. `layers` runs the decoder on vectors, in place."""
        return layers(self.device.ops.embed(ids, self.table))

    def next_row(self, conditioning: int, sample: list[int]) -> Row:
        """It ends with the sample's ids, each plus a constant."""
        return tuple(sample)

    def advance(self, rows: Tensor, samples: Tensor) -> None:
        """`next_row` on the device, in place."""
        raise NotImplementedError

    def state(self, ids: Tensor, hidden: Tensor) -> Tensor:
        """From a step's rows and its last layer's output, [tokens, state_width]."""
        raise NotImplementedError

    def tap_output(self, hidden: Tensor) -> Tensor:
        """What a generation is given of its tapped states."""
        return hidden

    def admit(self, generation: Generation) -> None:
        """Fills its slot of the per-sequence tables."""
        if generation.sampler_rows.view(np.float32)[0, SamplerColumn.PENALTY] != 1:
            seen = self.seen[generation.slot].zero_()
            if generation.history:
                seen[torch.tensor(generation.history, device=seen.device)] = 1

    def allocate(self, slots: int) -> None:
        """Makes the per-sequence tables. Padding uses the slot after the last."""
        self.seen = self.device.zeros(slots + 1, len(self.bans), dtype=torch.int8)

    def allocate_cache(self, positions: int) -> None:
        """Makes what it keeps for each position besides its decoder's cache, and counts in `bytes_per_position`."""

    def sample_step(self, hidden: Tensor, sampler_rows: Tensor, out: Tensor) -> None:
        """From the last layer's output [rows, width] and `sampler_rows` [rows, samplers, settings], fills `out`.

        It queues `nearly_done` once, where the host should begin to plan the next step.
        """
        self.nearly_done.queue()
        self.sample(hidden, sampler_rows, out)

    def sample(self, hidden: Tensor, sampler_rows: Tensor, out: Tensor) -> None:
        self.device.ops.sample(self.logits(hidden), sampler_rows[:, 0], self.seen, self.bans, out[:, 0], 0)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.device.ops.linear(hidden, self.head, "logits")
