"""How the sequences of a denoising step share one matrix: every text's rows, and then every picture's."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

TILE = 128  # queries in one program of the attention kernel
SHIFT, SCALE, GATE = range(3)  # of a modulation, which has the three for attention and then the three for the MLP


class Rows(NamedTuple):
    """One sequence. Its text and picture attend to each other, and to its memory."""

    picture: range
    text: range
    memory: range  # keys and values alone, past the matrix's last row


@dataclass(frozen=True)
class JointHeads:
    count: int
    width: int
    eps: float
    centred: bool  # queries and keys get a layer norm, and not an RMS norm
    halves: bool  # rotary pairs are half a head apart, and not neighbours
    group: int = 1  # query heads that share a key and a value

    @property
    def kv_count(self) -> int:
        return self.count // self.group

    @property
    def row_width(self) -> int:
        """Of a row's queries, keys and values."""
        return (self.count + 2 * self.kv_count) * self.width


@dataclass(frozen=True)
class Packing:
    sequences: list[Rows]
    text_rows: int
    groups: Tensor  # [rows] int32: which modulation each row takes
    rope: Tensor  # [rows, 2, head width / 2] float32: cosines and sines
    tiles: Tensor  # [tiles, 8] int32: where its queries start and stop, and the same for the three ranges of its keys
    memories: list[list[Tensor]]  # for each sequence that has one, each block's [rows, 2 * width]


def tile_table(sequences: list[Rows]) -> list[list[int]]:
    return [
        [first, min(first + TILE, queries.stop), *(end for keys in rows for end in (keys.start, keys.stop))]
        for rows in sequences
        for queries in (rows.picture, rows.text)
        for first in queries[::TILE]
    ]
