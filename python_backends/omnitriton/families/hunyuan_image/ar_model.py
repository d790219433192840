"""The backbone on the engine: pictures go into its cache by a dense pass, and a prompt's keys and values come out."""

from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from omnitriton.engine.dense_prefill import DensePrefillModel, fill_cache
from omnitriton.engine.generation import STOP_TOKEN, Generation
from omnitriton.engine.runner import cache_slots
from omnitriton.families.hunyuan_image import dense
from omnitriton.families.hunyuan_image.backbone import load_decoder, load_head, load_table
from omnitriton.families.hunyuan_image.config import Config
from omnitriton.layers.decoder import Decoder
from omnitriton.layers.weights import Weights
from omnitriton.protocol.messages import Array, Media
from omnitriton.stages.arrays import to_array


@dataclass(eq=False, kw_only=True)
class MultimodalGeneration(Generation):
    media: list[Media] = field(default_factory=list)


class TextModel(DensePrefillModel):
    """Until its `min_samples`, a generation can sample nothing but one of `ratios`."""

    def __init__(self, weights: Weights, config: Config, ratios: list[int]) -> None:
        decoder = load_decoder(weights, config)
        bans = torch.full((config.vocab_size,), STOP_TOKEN, dtype=torch.int8)
        bans[ratios] = 0
        head = load_head(weights, config, decoder)
        super().__init__(decoder, load_table(weights, config), head, bans.to(weights.device.place))
        self._kv_heads = config.num_key_value_heads

    def prefill(self, generation: Generation) -> None:
        if not isinstance(generation, MultimodalGeneration) or not generation.media:
            return
        media = generation.media
        start = generation.computed
        end = media[-1].start + media[-1].vectors.shape[0]
        if start < end:
            ids = [max(row[0], 0) for row in generation.rows[:end]]
            x = dense.embed(self.table, ids, media, start)
            places = dense.positions(end, media)[start:]
            self.engine.on_every_rank(
                fill_cache, x.cpu(), places, dense.stretches(start, end, media), cache_slots(generation, range(end))
            )
            generation.computed = end

    def read_cache(self, generation: Generation) -> list[Array]:
        """Nothing, if it has lost its pages to another."""
        if not generation.computed:
            return []
        return self.engine.on_every_rank(_read, cache_slots(generation, range(generation.computed)), self._kv_heads)


def _read(decoder: Decoder, cache: list[Tensor], slots: Tensor, kv_heads: int) -> list[Array]:
    """With all ranks' heads, so that the next stage may be split in another way."""
    split = decoder.device.split
    slots = slots.to(decoder.device.place)
    layers = []
    for layer in cache:
        own = layer[slots]
        shares = [own]
        if split.size > 1:
            shares = [torch.empty_like(own) for _ in range(split.size)]
            dist.all_gather(shares, own)
        if not split.rank:  # ranks that outnumber the KV heads hold copies
            layers.append(to_array(torch.cat(shares[:: max(1, split.size // kv_heads)], 2)))
    return layers
