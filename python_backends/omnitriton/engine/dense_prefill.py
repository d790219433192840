"""For a model whose prompts the engine's steps cannot compute, as when a picture's rows all see each other."""

import numpy as np
from torch import Tensor

from omnitriton.engine.engine import Engine
from omnitriton.engine.generation import Generation
from omnitriton.engine.model import Model
from omnitriton.layers.decoder import Decoder
from omnitriton.layers.dense import Member, Stretch, run_layers


class AdmissionError(Exception):
    """One generation's prompt could not be computed. The step had launched nothing, and shared none of its pages."""

    def __init__(self, generation: Generation, error: Exception) -> None:
        super().__init__(f"{type(error).__name__}: {error}")
        self.generation = generation


class DensePrefillModel(Model):
    """As a generation is admitted, its prompt's start goes into the cache by dense passes."""

    engine: Engine  # set by whoever makes it

    def prefill(self, generation: Generation) -> None:
        """It goes on from `generation.computed`, and moves that on."""
        raise NotImplementedError

    def admit(self, generation: Generation) -> None:
        super().admit(generation)
        try:
            self.prefill(generation)
        except Exception as error:
            raise AdmissionError(generation, error) from error


def fill_cache(
    decoder: Decoder, cache: list[Tensor], x: Tensor, places: np.ndarray, parts: list[Stretch], slots: Tensor
) -> None:
    """For `Engine.on_every_rank`. `slots` are of the rows that are in the cache, and then of `x`."""
    old, new = slots.to(decoder.device.place).split([len(slots) - len(x), len(x)])
    kept: list[Tensor] = []
    member = Member([layer[old] for layer in cache], parts)
    run_layers(decoder, x.to(decoder.device.place), places, [member], kept)
    for layer, entries in zip(cache, kept, strict=True):
        layer[new] = entries
