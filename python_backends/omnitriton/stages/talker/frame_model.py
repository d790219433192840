"""A talker whose sample is a frame of several codes."""

from itertools import accumulate
from operator import add

import torch
from torch import Tensor

from omnitriton.engine.model import Model
from omnitriton.engine.sequence import Row
from omnitriton.kernels.operands import Linear
from omnitriton.layers.decoder import Decoder
from omnitriton.stages.talker.prompt import NO_TEXT


class FrameModel(Model):
    """A row of input is a text token and a frame's codes, as ids into one table. Either may be missing.

    The table holds `tables`, which are each group's code embeddings, and then `words`, which are the text's.
    """

    samplers = 2

    def __init__(self, decoder: Decoder, tables: list[Tensor], words: Tensor, head: Linear, bans: Tensor) -> None:
        super().__init__(decoder, torch.cat([*tables, words]), head, bans.to(decoder.device.place))
        sizes = [len(table) for table in tables]
        *self._offsets, self._words_at = accumulate(sizes, initial=0)
        *self.tables, self.words = self.table.split([*sizes, len(words)])
        self.outputs = len(tables)
        self.parts = len(tables) + 1

    def row(self, token: int, *codes: int) -> Row:
        return (self._word(token), *map(add, codes, self._offsets), *[-1] * (self.outputs - len(codes)))

    def text_rows(self, tokens: list[int]) -> list[Row]:
        """`row` for each token, several times as fast."""
        no_codes = (-1,) * self.outputs
        return [(token + self._words_at, *no_codes) for token in tokens]

    def next_row(self, conditioning: int, sample: list[int]) -> Row:
        codes = map(add, sample, self._offsets) if any(sample) else self._offsets  # a sample in flight is all zeros
        return (self._word(conditioning), *codes)

    def stand_in_row(self, mark: int) -> Row:
        """For a position whose input is injected."""
        return (-1 - mark,) * self.parts

    def _word(self, token: int) -> int:
        return -1 if token == NO_TEXT else token + self._words_at
