"""The weights for understanding on the engine, for the thinker and the ar stage.

A picture's rows all see each other, so a prompt goes into the cache by dense passes, up to its last picture's end.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from omnitriton.engine.dense_prefill import DensePrefillModel, fill_cache
from omnitriton.engine.generation import STOP_TOKEN, Generation, Injection
from omnitriton.engine.runner import cache_slots
from omnitriton.families.bagel.backbone import MARK_ROWS, Context, MixtureOfTransformers, Words
from omnitriton.layers.decoder import Decoder
from omnitriton.layers.dense import Stretch, causal_stretches


@dataclass(eq=False, kw_only=True)
class EditGeneration(Generation):
    latent_starts: set[int] = field(default_factory=set)  # of those injections that are the VAE's latents


class LanguageModel(DensePrefillModel):
    """Its generations' `injections` are whole pictures, with their marks."""

    injection_depth = 1

    def __init__(self, decoder: Decoder, words: Words, stop: int, generation: Decoder | None = None) -> None:
        """It needs the weights for `generation` only to read latents."""
        bans = decoder.device.zeros(len(words.table), dtype=torch.int8)
        bans[stop] = STOP_TOKEN
        super().__init__(decoder, words.table, words.head, bans)
        self._mixture = MixtureOfTransformers(decoder, generation) if generation else None

    def prefill(self, generation: Generation) -> None:
        for picture in generation.injections:
            if generation.computed < picture.start:
                ids = torch.tensor(generation.rows[generation.computed : picture.start], device=self.device.place)
                self._extend(generation, self.table[ids[:, 0]], causal_stretches(len(ids)))
            left = picture.start + len(picture.vectors) - generation.computed
            if left <= 0:
                continue
            if isinstance(generation, EditGeneration) and picture.start in generation.latent_starts:
                self._extend_by_latents(generation, picture)
            else:
                x = picture.vectors[-left:, 0].to(self.device.place, self.device.dtype, copy=True)
                self._extend(generation, x, [Stretch(left, causal=False)])

    def _extend(self, generation: Generation, x: Tensor, stretches: list[Stretch]) -> None:
        assert generation.positions is not None
        end = generation.computed + len(x)
        places = generation.positions[generation.computed : end]
        self.engine.on_every_rank(fill_cache, x, places, stretches, cache_slots(generation, range(end)))
        generation.computed = end

    def _extend_by_latents(self, generation: Generation, picture: Injection) -> None:
        """The whole picture is computed, even if the cache has its start."""
        assert generation.positions is not None
        end = picture.start + len(picture.vectors)
        slots = cache_slots(generation, range(end)).to(self.device.place)
        position = float(generation.positions[picture.start, 0])
        self.engine.on_every_rank(self._fill_latents, picture.vectors[:, 0], position, slots, end - generation.computed)
        generation.computed = end

    def _fill_latents(
        self, _: Decoder, cache: list[Tensor], x: Tensor, position: float, slots: Tensor, new: int
    ) -> None:
        """`slots` are of the context and the picture. Only the last `new` are written."""
        assert self._mixture
        earlier = slots[: -len(x)]
        context = Context([layer[earlier] for layer in cache if len(earlier)], position)
        kept: list[Tensor] = []
        # With its end's mark rolled round to the front, the marks come before the latents.
        self._mixture(x.roll(1, 0), self._mixture.pack([context], [len(x) - MARK_ROWS]), kept)
        for layer, entries in zip(cache, kept, strict=True):
            layer[slots[-new:]] = entries.roll(-1, 0)[-new:]

    def read_cache(self, generation: Generation) -> Tensor:
        """Of all that it has computed, on the host: [tokens, layers, 2, KV heads, width]."""
        slots = cache_slots(generation, range(generation.computed)).to(self.device.place)
        return self.engine.on_every_rank(lambda _, cache: torch.stack([layer[slots] for layer in cache], 1).cpu())
