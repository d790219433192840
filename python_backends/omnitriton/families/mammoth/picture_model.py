"""The language model on the engine, while it generates a picture's tokens with guidance."""

import math
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from omnitriton.engine.dense_prefill import DensePrefillModel
from omnitriton.engine.generation import NEVER, Generation
from omnitriton.engine.guidance import GuidedEngine, GuidedGeneration, guided_logits
from omnitriton.engine.runner import cache_slots
from omnitriton.families.mammoth.backbone import Backbone, PictureWeights
from omnitriton.families.mammoth.config import PictureTokens
from omnitriton.kernels.operands import SamplerColumn
from omnitriton.layers.decoder import Decoder
from omnitriton.layers.weights import Weights


@dataclass(eq=False, kw_only=True)
class GridGeneration(GuidedGeneration):
    """Its rows and samples count from the first picture token."""

    prompt: list[int]
    columns: int


class PictureModel(DensePrefillModel):
    """Owns each sequence's scale and grid. All but a prompt's last token is computed on admission.

    So the engine's steps have only picture tokens, and read only one MLP in each layer.
    """

    engine: GuidedEngine

    def __init__(
        self, weights: Weights, backbone: Backbone, pictures: PictureWeights, tokens: PictureTokens, first: int
    ) -> None:
        """`first` is the first picture token."""
        decoder = backbone.picture_decoder
        head = pictures.head[: tokens.visual_token_end_id - first]
        bans = weights.device.zeros(len(head), dtype=torch.int8)
        self._row_end = tokens.eol_token_id - first
        bans[: tokens.visual_token_start_id - first] = NEVER
        bans[self._row_end] = 0
        super().__init__(decoder, pictures.table, weights.linear(head, norm=decoder.norm), bans)
        self._backbone = backbone

    @property
    def bytes_per_position(self) -> int:
        return 2 * super().bytes_per_position

    def allocate(self, slots: int) -> None:
        super().allocate(slots)
        self._scales = self.device.zeros(slots + 1, dtype=torch.float32)
        self._columns = self.device.zeros(slots + 1, dtype=torch.int32)

    def prefill(self, generation: Generation) -> None:
        grid = cast(GridGeneration, generation)
        self._scales[grid.slot] = grid.scale
        self._columns[grid.slot] = grid.columns
        prompts = [grid.prompt[:-1], grid.prompt[grid.condition : -1]]
        branches = grid, self.engine.unconditional(grid)
        slots = [cache_slots(branch, range(len(prompt))) for branch, prompt in zip(branches, prompts, strict=True)]
        self.engine.on_every_rank(self._fill_cache, prompts, torch.cat(slots).to(self.device.place))
        grid.computed = len(prompts[0])

    def sample(self, hidden: Tensor, sampler_rows: Tensor, out: Tensor) -> None:
        """Each row of the grid ends with a token that is not chosen."""
        settings = sampler_rows[::2, 0].contiguous()
        slots = settings[:, SamplerColumn.SLOT]
        columns = self._columns[slots]
        logits = guided_logits(self.logits(hidden), self._scales[slots])
        at_end = settings[:, SamplerColumn.STEP] % (columns + 1) == columns
        logits.masked_fill_(at_end[:, None], -math.inf)
        logits[:, self._row_end] = torch.where(at_end, 0, -math.inf)
        self.device.ops.sample(logits, settings, self.seen, self.bans, out[: len(logits), 0], 0)

    def _fill_cache(self, _: Decoder, cache: list[Tensor], prompts: list[list[int]], slots: Tensor) -> None:
        for layer, entries in zip(cache, self._backbone.entries(prompts), strict=True):
            layer[slots] = entries
