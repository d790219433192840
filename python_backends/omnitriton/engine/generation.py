"""One stream in an engine: its sequence, with what the model and the sampler need to know about it."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from omnitriton.engine.logits_rules import LogitsRules
from omnitriton.engine.sequence import Sequence
from omnitriton.kernels.operands import SamplerColumn
from omnitriton.protocol.parameters import LARGEST, Sampling

# A token's levels in a model's `bans`.
STOP_TOKEN = 1
NEVER = 2


class Injection(NamedTuple):
    """Vectors for the positions from `start` on. The first of `depth` is the input; the rest join later layers."""

    start: int
    vectors: Tensor  # [positions, depth, width], on the host


@dataclass(eq=False, kw_only=True)
class Generation(Sequence):
    """Owns a stream's rows, sampling settings and progress. Once it is added, only the engine thread touches it."""

    sampler_rows: np.ndarray  # [samplers, len(SamplerColumn)]: see `pack_sampling`
    min_samples: int = 0  # before which stop tokens are banned
    history: list[int] = field(default_factory=list)  # tokens under the repetition penalty; the engine adds samples
    positions: np.ndarray | None = None  # [prompt, 3] if they are not simply 0, 1, 2...
    injections: list[Injection] = field(default_factory=list)
    max_samples: int = LARGEST  # the engine lowers it to what the context holds
    # The next row is the latest sample and this, such as a talker's text token. While it gives None, the stream waits.
    conditioning: Callable[[], int | None] = lambda: 0
    # For a model that `takes_vectors`: the bytes of what a row adds to its input, by the row's first id.
    vectors: dict[int, bytes] = field(default_factory=dict)
    wants_states: bool = False  # of a model that has them
    taps: list[range] = field(default_factory=list)  # injected positions whose tapped states it wants
    encoder_slot: int = 0  # for an encoder-decoder: which of the encoder's outputs it attends to
    routers: np.ndarray | None = None  # [prompt]: which of a mixture's routers each row takes, if not the first
    rules: LogitsRules | None = None  # for an engine that has been told to `allow_rules`
    awaited: bool = False  # another stage needs the device as soon as the first sample is in: see `Engine`

    # The engine's own:
    samples_launched: int = 0
    samples: int = 0  # samples received
    latest: list[int] = field(default_factory=list)
    in_flight: int | None = None  # its row in the output of the step that is running
    states: Tensor | None = None  # on the host: of the rows that came between the last sample and the latest
    tapped: list[Tensor] = field(default_factory=list)  # on the host: for each of `taps`, from the first sample on

    def __post_init__(self) -> None:
        self._shift = 0.0 if self.positions is None else float(self.positions.max()) + 1 - len(self.positions)

    @classmethod
    def from_tokens(cls, tokens: list[int], sampling: Sampling, seed: int) -> "Generation":
        """For a plain language model."""
        return cls(
            [(token,) for token in tokens],
            sampler_rows=pack_sampling(sampling, seed, "")[None],
            min_samples=sampling.min_tokens or 0,
            max_samples=sampling.max_tokens or LARGEST,
            history=list(tokens),
        )

    @property
    def ban(self) -> int:
        """The lowest level that its next sample may not have."""
        return STOP_TOKEN if self.samples_launched < self.min_samples else NEVER

    def rotary(self, start: int, end: int) -> list[float]:
        """The three rotary positions of each of these rows, flattened."""
        if self.positions is None and end == start + 1:
            return [start, start, start]
        given = [] if self.positions is None else self.positions[start:end].ravel().tolist()
        return given + [index + self._shift for index in range(start + len(given) // 3, end) for _ in range(3)]


def content_mark(vectors: Tensor) -> int:
    """What stands for injected vectors in a row, so that only equal ones share a prefix."""
    return int.from_bytes(hashlib.blake2b(vectors.float().numpy().tobytes(), digest_size=7).digest(), "big")


def stream_seed(seed: int, stream: str) -> int:
    """Of 31 bits."""
    return int.from_bytes(hashlib.blake2b(f"{stream} {seed}".encode(), digest_size=4).digest(), "big") >> 1


def pack_sampling(sampling: Sampling, seed: int, stream: str) -> np.ndarray:
    """One sampler's row of settings. `stream` keeps the noise of a request's several samplers independent."""
    row = np.zeros(len(SamplerColumn), np.int32)
    row[SamplerColumn.SEED] = stream_seed(seed, stream)
    row[SamplerColumn.TOP_K] = max(sampling.top_k or 0, 0)
    row[SamplerColumn.BAN] = NEVER
    temperature = sampling.temperature if (sampling.temperature or 0) >= 1e-5 else 0  # less would overflow the scores
    row.view(np.float32)[SamplerColumn.TEMPERATURE :] = (
        temperature,
        sampling.top_p or 1,
        sampling.repetition_penalty or 1,
    )
    return row
