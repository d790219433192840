"""The code predictor: given a talker's state and a frame's first code, it samples the frame's other codes."""

from collections.abc import Callable

import torch
from torch import Tensor

from omnitriton.kernels.operands import PAGE, CachedLayer, Layout, Linear, WholePass
from omnitriton.layers.decoder import Decoder
from omnitriton.ops.device import Event
from omnitriton.protocol.errors import SetupError

# The last passes take about as long as the host does to plan the next step, which is longer for more rows.
LAST_PASSES = 7
ROWS_A_PASS = 32


def one_page_pass(decoder: Decoder, sequences: int, start: int, count: int) -> tuple[Layout, Tensor]:
    """The layout and the rotation for `count` positions of sequences that each have one page of a cache."""
    place = decoder.device.place
    page = torch.arange(sequences, dtype=torch.int32, device=place)
    indices = torch.arange(start, start + count, dtype=torch.int32, device=place).repeat(sequences)
    tiles = torch.stack([page * count, torch.full_like(page, count), torch.full_like(page, start), page], 1)
    layout = Layout(page.repeat_interleave(count) * PAGE + indices, tiles, page, count, True)
    return layout, decoder.rotary(indices.float()[:, None].expand(-1, 3))


def first_sequences(layout: Layout, sequences: int) -> Layout:
    """Of a `one_page_pass`."""
    count = layout.tile_tokens
    return Layout(layout.slots[: sequences * count], layout.tiles[:sequences], layout.pages[:sequences], count, True)


class CodePredictor:
    """Owns a small decoder and its KV cache. The talker's engine thread runs it, inside the step's graph.

    Each frame starts with an empty cache and fits one page, so every pass's layout is known beforehand.
    """

    def __init__(
        self,
        decoder: Decoder,
        tables: list[Tensor],
        heads: list[Linear],
        state: Callable[[Tensor], Tensor],
        nucleus_first: bool = False,
    ) -> None:
        """`tables` embed each group's codes, and `heads` give the logits of each group but the first. `state` takes
        the output of the talker's last layer to the first position's input. For `nucleus_first`, see `ops.sample`.
        """
        self.groups = len(tables)
        self.vocabulary = heads[0].weight.shape[0]
        self._device = decoder.device
        if self.groups > PAGE:
            raise SetupError(f"a frame of {self.groups} codes is not supported: the most is {PAGE}")
        self._decoder = decoder
        self._tables = tables
        self._heads = heads
        self._state = state
        self._nucleus_first = nucleus_first

    def allocate(self, rows: int) -> None:
        self._cache = self._decoder.new_cache(rows * PAGE)
        self._seen = self._device.zeros(rows + 1, self.vocabulary, dtype=torch.int8)
        spans = [(0, 2), *((start, 1) for start in range(2, self.groups))]  # first the state and the first code
        self._passes = [one_page_pass(self._decoder, rows, start, count) for start, count in spans]
        self._whole_pass = self._find_whole_pass()

    def _find_whole_pass(self) -> WholePass | None:
        """For every pass but the first."""
        layers = [
            CachedLayer((layer.qkv, layer.out, *layer.mlp), layer.heads, cache)
            for layer, cache in zip(self._decoder.layers, self._cache, strict=True)
            if isinstance(layer.mlp, tuple)
        ]
        suits = len(layers) == len(self._cache) and self.groups % 2 == 0
        return self._device.ops.whole_pass(layers, self._heads[0]) if suits else None

    def __call__(self, hidden: Tensor, sampler_rows: Tensor, codes: Tensor, nearly_done: Event) -> None:
        """From the output of the talker's last layer, fills `codes` [rows, groups] from its second column on."""
        state = self._state(hidden)
        self._seen.zero_()
        for group in range(1, self.groups):
            if group == max(1, self.groups - LAST_PASSES - len(hidden) // ROWS_A_PASS):
                nearly_done.queue()
            logits = self._logits(state, codes[:, group - 1], group)
            self._device.ops.sample(logits, sampler_rows, self._seen, None, codes[:, group], group, self._nucleus_first)

    def _logits(self, state: Tensor, codes: Tensor, group: int) -> Tensor:
        """Of this group, whose position is its number, after the `codes` of the one before."""
        ops = self._device.ops
        rows = len(codes)
        layout, rope = self._passes[group - 1]
        count = layout.tile_tokens
        table = self._tables[group - 1]
        head = self._heads[group - 1]
        if count == 1 and self._whole_pass and rows <= self._whole_pass.rows:
            return self._whole_pass(codes, table, group, rope, head)
        x = ops.embed(codes[:, None], table)
        if count == 2:
            x = torch.stack([state, x], 1).flatten(0, 1)
        self._decoder(x, rope[: len(x)], self._cache, first_sequences(layout, rows))
        return ops.linear(x[count - 1 :: count].contiguous(), head, "logits")
