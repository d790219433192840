"""The ways in which a decoder's matrices may be kept in fewer bits."""

from typing import Literal, NamedTuple

Encoding = Literal["fp8", "int8", "int4"]  # fp8 is E4M3

BITS: dict[Encoding, int] = {"fp8": 8, "int8": 8, "int4": 4}


class Scheme(NamedTuple):
    encoding: Encoding
    group: int | None = 128  # a row's columns that share a scale; or all of them
