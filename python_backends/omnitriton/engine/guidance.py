"""Classifier-free guidance in an autoregressive stage.

The scheduler sees one sequence. Its unconditional branch exists only in the runner, so the two are never apart.
"""

import copy
from array import array
from dataclasses import dataclass
from typing import cast

from msgspec.structs import replace
from torch import Tensor

from omnitriton.engine.engine import Engine
from omnitriton.engine.generation import Generation
from omnitriton.engine.model import Model
from omnitriton.engine.runner import Capacity, PendingStep, Runner
from omnitriton.engine.sequence import Span
from omnitriton.protocol.settings import Settings


@dataclass(eq=False, kw_only=True)
class GuidedGeneration(Generation):
    scale: float
    condition: int  # rows at its start, which the unconditional branch lacks


class PairedRunner(Runner):
    """It has twice the pages that the scheduler knows of. The unconditional branches have the second half."""

    group = 2

    def __init__(self, model: Model, capacity: Capacity, settings: Settings) -> None:
        pages, sequences, tokens, *rest = capacity
        super().__init__(model, Capacity(2 * pages, 2 * sequences, 2 * tokens, *rest), settings)
        self._known_pages = pages

    def launch(self, spans: list[Span]) -> PendingStep:
        paired: list[Span] = []
        for span in spans:
            generation = cast(GuidedGeneration, span.sequence)
            lacked = generation.condition
            paired += span, Span(self.unconditional(generation), span.start - lacked, span.end - lacked)
        return self._send_back(self._launch(paired, self._whole_graphs)[::2])

    def unconditional(self, generation: GuidedGeneration) -> Generation:
        branch = copy.copy(generation)
        branch.rows = generation.rows[generation.condition :]
        branch.pages = array("i", [page + self._known_pages for page in generation.pages])
        return branch


class GuidedEngine(Engine):
    """For `GuidedGeneration`s, whose model computes at least their `condition` as it admits them.

    Its `bytes_per_position` counts both branches, and its `sample` is given each pair's rows together.
    """

    runner_type = PairedRunner

    def __init__(self, model: Model, settings: Settings, context: int, cache_bytes: int, elastic: bool = False) -> None:
        """A page's second half holds other rows than its first, so no prefix is shared."""
        super().__init__(model, replace(settings, enable_prefix_caching=False), context, cache_bytes, elastic)
        self.unconditional = cast(PairedRunner, self._runner).unconditional


def guided_logits(paired: Tensor, scales: Tensor) -> Tensor:
    """From [2 * pairs, vocabulary], the conditional branch's first, and [pairs]."""
    return paired[1::2].lerp(paired[0::2], scales[:, None])
