"""Reading a `QuantisedMatrix` inside a kernel. It takes only integer operations, and so no FP8 hardware.

A *field* is a value's bits placed in a float32. An integer's fill the top of the mantissa of 2 ** bits.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from omnitriton.kernels.launch import load_columns
from omnitriton.kernels.operands import Matrix


def operands(matrix: Matrix) -> tuple[Any, ...]:
    """A kernel's W, SCALES, ZEROS, ENCODING and GROUP."""
    if isinstance(matrix, Tensor):
        return matrix, None, None, None, None
    return matrix.words, matrix.scales, matrix.zeros, matrix.encoding, matrix.group


@triton.jit
def _field(words, INDEX: tl.constexpr, ENCODING: tl.constexpr):
    if ENCODING == "fp8":
        bits = ((words << (24 - 8 * INDEX)) >> 4) & -0x78100000
        return bits.to(tl.float32, bitcast=True) * 2.0**120  # the exponents' biases differ by that
    else:
        BITS: tl.constexpr = 4 if ENCODING == "int4" else 8
        SHIFT: tl.constexpr = 23 - BITS * (INDEX + 1)
        if SHIFT >= 0:  # noqa: SIM108
            moved = words << SHIFT
        else:
            moved = words >> -SHIFT
        bits = (moved & (((1 << BITS) - 1) << (23 - BITS))) | ((127 + BITS) << 23)
        return bits.to(tl.float32, bitcast=True)


@triton.jit
def _load_groups(SCALES, ZEROS, groups, ENCODING: tl.constexpr):
    """Their scales, and the fields that stand for zero."""
    BITS: tl.constexpr = 4 if ENCODING == "int4" else 8
    scales = tl.load(SCALES + groups).to(tl.float32)
    if ZEROS is None:
        zeros = 0.0 if ENCODING == "fp8" else 1.5 * (1 << BITS)
    else:
        zeros = tl.load(ZEROS + groups).to(tl.float32) + (1 << BITS)
    return scales, zeros


@triton.jit
def _four(words, scales, offsets, FIRST: tl.constexpr, STEP: tl.constexpr, ENCODING: tl.constexpr):
    """Joining keeps a word's values in the thread that loaded it."""
    first = _field(words, FIRST, ENCODING) * scales - offsets
    second = _field(words, FIRST + STEP, ENCODING) * scales - offsets
    third = _field(words, FIRST + 2 * STEP, ENCODING) * scales - offsets
    fourth = _field(words, FIRST + 3 * STEP, ENCODING) * scales - offsets
    return tl.join(tl.join(first, third), tl.join(second, fourth))


@triton.jit
def load_quantised(
    W, SCALES, ZEROS, ENCODING: tl.constexpr, GROUP: tl.constexpr, rows, first, K: tl.constexpr, BN: tl.constexpr,
    BK: tl.constexpr,
):  # fmt: skip
    """[BN, BK] float32: those rows from the column `first`, a multiple of BK. From column K on, it is finite."""
    PER_WORD: tl.constexpr = 8 if ENCODING == "int4" else 4
    SPAN: tl.constexpr = GROUP if GROUP < BK else BK
    GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
    spans = tl.arange(0, BK // SPAN)[None, :, None]
    at = tl.multiple_of(first // PER_WORD, BK // PER_WORD)
    at += spans * (SPAN // PER_WORD) + tl.arange(0, SPAN // PER_WORD)[None, None, :]
    pointers = W + rows[:, None, None] * (K // PER_WORD) + at
    groups = first // GROUP + spans
    if K % BK == 0:
        words = tl.load(pointers)
    else:
        words = tl.load(pointers, at < K // PER_WORD, 0)
        groups = tl.minimum(groups, GROUPS - 1)
    scales, zeros = _load_groups(SCALES, ZEROS, rows[:, None, None] * GROUPS + groups, ENCODING)
    offsets = scales * zeros
    if PER_WORD == 4:
        values = _four(words, scales, offsets, 0, 1, ENCODING)
    else:
        values = tl.join(_four(words, scales, offsets, 0, 2, ENCODING), _four(words, scales, offsets, 1, 2, ENCODING))
    return tl.reshape(values, (BN, BK))


@triton.jit
def load_words(
    W, SCALES, ZEROS, ENCODING: tl.constexpr, GROUP: tl.constexpr, rows, first, K: tl.constexpr, BK: tl.constexpr
):
    """For `dot_words`: BK columns of `rows` [outputs, inputs, 1] from `first` on, with their scales and zeros."""
    PER_WORD: tl.constexpr = 8 if ENCODING == "int4" else 4
    SPAN: tl.constexpr = GROUP if GROUP < BK else BK
    GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
    # This is 0. It keeps the compiler from loading more than eight values to a thread, which is what it has of `x`.
    unaligned = tl.program_id(2) * (8 // PER_WORD)
    at = first // PER_WORD + unaligned + tl.arange(0, BK // PER_WORD)[None, None, :]
    words = load_columns(W + rows * (K // PER_WORD) + at, at, K // PER_WORD, K % BK == 0)
    groups = tl.minimum(first // GROUP + tl.arange(0, BK // SPAN), GROUPS - 1)[None, None, :]
    scales, zeros = _load_groups(SCALES, ZEROS, rows * GROUPS + groups, ENCODING)
    return words, scales, zeros


@triton.jit
def _dot_four(words, x, FIRST: tl.constexpr, STEP: tl.constexpr, ENCODING: tl.constexpr):
    even, odd = tl.split(x)
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    total = _field(words, FIRST, ENCODING) * first
    total += _field(words, FIRST + STEP, ENCODING) * second
    total += _field(words, FIRST + 2 * STEP, ENCODING) * third
    total += _field(words, FIRST + 3 * STEP, ENCODING) * fourth
    return total, first + second + third + fourth


@triton.jit
def dot_words(words, scales, zeros, x, ENCODING: tl.constexpr, INPUTS: tl.constexpr, BK: tl.constexpr):
    """Each output's sum over `x` [INPUTS, BK] float32, which is zero from column K on.

    It parts the small input by a word's places, and so the weights never leave the thread that loaded them.
    """
    if ENCODING == "int4":
        even, odd = tl.split(tl.reshape(x, (1, INPUTS, BK // 8, 2, 2, 2)))
        total, sums = _dot_four(words, even, 0, 2, ENCODING)
        odd_total, odd_sums = _dot_four(words, odd, 1, 2, ENCODING)
        total += odd_total
        sums += odd_sums
    else:
        total, sums = _dot_four(words, tl.reshape(x, (1, INPUTS, BK // 4, 2, 2)), 0, 1, ENCODING)
    GROUPS: tl.constexpr = scales.shape[2]
    total = tl.sum(tl.reshape(total, (total.shape[0], INPUTS, GROUPS, total.shape[2] // GROUPS)), 3)
    if ENCODING != "fp8":
        total -= zeros * tl.sum(tl.reshape(sums, (1, INPUTS, GROUPS, sums.shape[2] // GROUPS)), 3)
    return tl.sum(tl.sum(total * scales, 1), 1)
