"""One stream in an engine: its sequence, with what the model and the sampler need to know about it."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from omnitriton.engine.sequence import Sequence
from omnitriton.kernels.operands import Draw
from omnitriton.parameters import LARGEST, Sampling

STOP_TOKEN, NEVER = 1, 2  # a token's level in a model's `bans`


class Injection(NamedTuple):
    """Vectors for the positions from `start` on. The first of `depth` is the input; the rest join later layers."""

    start: int
    vectors: Tensor  # [positions, depth, width], on the host


@dataclass(eq=False, kw_only=True)
class Generation(Sequence):
    draws: np.ndarray  # [samplers, len(Draw)]: see `draw_settings`
    min_samples: int = 0  # before which stop tokens are banned
    history: list[int] = field(default_factory=list)  # tokens under the repetition penalty; the engine adds samples
    positions: np.ndarray | None = None  # [prompt, 3] if they are not simply 0, 1, 2...
    injections: list[Injection] = field(default_factory=list)
    max_samples: int = LARGEST  # the engine lowers it to what the context holds
    # The next row is the latest sample and this, such as a talker's text token. While it gives None, the stream rests.
    cue: Callable[[], int | None] = lambda: 0
    # For a model that `takes_vectors`: the bytes of what a row adds to its input, by the row's first id.
    vectors: dict[int, bytes] = field(default_factory=dict)
    wants_states: bool = False  # of a model that has them

    # The engine's own:
    asked: int = 0  # samples launched
    samples: int = 0  # samples received
    latest: list[int] = field(default_factory=list)
    in_flight: int | None = None  # its row in the output of the step that is running
    states: Tensor | None = None  # on the host: of the rows that came between the last sample and the latest
    tapped: list[Tensor] = field(default_factory=list)  # for each injection, from the first sample on

    def __post_init__(self) -> None:
        self._shift = 0.0 if self.positions is None else float(self.positions.max()) + 1 - len(self.positions)

    def rotary(self, start: int, end: int) -> list[float]:
        """The three rotary positions of each of these rows, flattened."""
        given = [] if self.positions is None else self.positions[start:end].ravel().tolist()
        return given + [index + self._shift for index in range(start + len(given) // 3, end) for _ in range(3)]


def draw_settings(sampling: Sampling, seed: int, stream: str) -> np.ndarray:
    """One sampler's row of settings. `stream` keeps the draws of a request's several samplers independent."""
    row = np.zeros(len(Draw), np.int32)
    row[Draw.SEED] = int.from_bytes(hashlib.blake2b(f"{stream} {seed}".encode(), digest_size=4).digest(), "big") >> 1
    row[Draw.TOP_K], row[Draw.BAN] = max(sampling.top_k or 0, 0), NEVER
    temperature = sampling.temperature if (sampling.temperature or 0) >= 1e-5 else 0  # less would overflow the scores
    row.view(np.float32)[Draw.TEMPERATURE :] = temperature, sampling.top_p or 1, sampling.repetition_penalty or 1
    return row
