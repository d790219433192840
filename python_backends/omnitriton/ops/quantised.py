"""Quantised matrices in plain PyTorch: making them, and what they stand for."""

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.kernels.operands import Matrix, QuantisedMatrix
from omnitriton.ops.joint import FP8_LARGEST
from omnitriton.protocol.quantisation import BITS, Encoding, Scheme

SLICE = 1 << 24  # values that are quantised at a time, which bounds the float32 copies
FP8_SCALES = 8  # that are tried for each group


def pack(values: Tensor, bits: int) -> Tensor:
    """The bytes of the last axis, or their low halves, as int32 words."""
    values = values.view(torch.uint8)
    if bits == 4:
        values = values[..., 0::2] | values[..., 1::2] << 4
    return values.contiguous().view(torch.int32)


def unpack(words: Tensor, bits: int) -> Tensor:
    """The inverse of `pack`, as uint8."""
    values = words.contiguous().view(torch.uint8)
    return torch.stack([values & 15, values >> 4], -1).flatten(-2) if bits == 4 else values


def dense(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """The weights that a matrix stands for."""
    if isinstance(matrix, Tensor):
        return matrix

    def for_each_column(of_groups: Tensor) -> Tensor:
        columns = matrix.shape[-1]
        return of_groups.float().repeat_interleave(min(matrix.group, columns), -1)[..., :columns]

    values = unpack(matrix.words, matrix.bits)
    if matrix.encoding == "fp8":
        weights = values.view(torch.float8_e4m3fn).float()
    else:
        weights = values.float() - (matrix.middle if matrix.zeros is None else for_each_column(matrix.zeros))
    weights *= for_each_column(matrix.scales)
    if matrix.order is not None:
        weights = weights[..., matrix.order.argsort()]
    return (weights if matrix.gain is None else weights * matrix.gain).to(dtype)


def quantise(weights: Tensor, scheme: Scheme) -> Matrix:
    """Rounds to the nearest value, symmetrically. A matrix whose rows are not whole words is left as it is."""
    *leading, columns = weights.shape
    if columns * BITS[scheme.encoding] % 32:
        return weights
    group = scheme.group or 1 << (columns - 1).bit_length()
    words = weights.new_empty(*leading, columns * BITS[scheme.encoding] // 32, dtype=torch.int32)
    scales = weights.new_empty(*leading, -(-columns // group), dtype=torch.bfloat16)
    if not weights.is_meta:
        slices = (each.flatten(0, -2).split(max(1, SLICE // columns)) for each in (weights, words, scales))
        for rows, own_words, own_scales in zip(*slices, strict=True):
            own_words[:], own_scales[:] = _quantise_rows(rows, scheme.encoding, group)
    return QuantisedMatrix(scheme.encoding, words, scales, group)


def _quantise_rows(rows: Tensor, encoding: Encoding, group: int) -> tuple[Tensor, Tensor]:
    bits = BITS[encoding]
    columns = rows.shape[1]
    middle = 1 << bits - 1
    grouped = F.pad(rows.float(), (0, -columns % group)).unflatten(1, (-1, group))
    peaks = grouped.abs().amax(2, keepdim=True).clamp(min=1e-8)
    if encoding == "fp8":
        scales = _best_fp8_scales(grouped, peaks)
        values = _to_fp8(grouped / scales)
    else:
        scales = (peaks / (middle - 1)).bfloat16()
        values = ((grouped / scales).round().clamp(1 - middle, middle - 1) + middle).to(torch.uint8)
    return pack(values.flatten(1)[:, :columns], bits), scales[..., 0]


def _to_fp8(x: Tensor) -> Tensor:
    return x.clamp(-FP8_LARGEST, FP8_LARGEST).to(torch.float8_e4m3fn)


def _best_fp8_scales(grouped: Tensor, peaks: Tensor) -> Tensor:
    """FP8 has range to spare, so any scale up to twice the least will do. Some put a group nearer to its grid."""
    candidates = [(peaks / FP8_LARGEST * 2 ** (step / FP8_SCALES)).bfloat16() for step in range(FP8_SCALES)]
    errors = [(_to_fp8(grouped / each).float() * each - grouped).norm(dim=2, keepdim=True) for each in candidates]
    return torch.cat(candidates, 2).gather(2, torch.cat(errors, 2).argmin(2, keepdim=True))
