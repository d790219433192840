"""Reads each library's layout of a quantised matrix into ours."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from omnitriton.kernels.operands import Matrix, QuantisedMatrix
from omnitriton.layers.matrices import combined
from omnitriton.layers.weights import ALL, Part
from omnitriton.loading.quantization_config import INTEGERS, QuantizationConfig, has_scales
from omnitriton.loading.weights import SavedWeights
from omnitriton.ops.device import Device
from omnitriton.ops.quantised import dense, pack, unpack
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.quantisation import Encoding

AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight outputs is
ONES = {4: 0x11111111, 8: 0x01010101}  # in every field of a word


class QuantisedWeights(SavedWeights):
    """A matrix stays quantised for a decoder that keeps it so. Whatever else asks for one gets plain weights."""

    def __init__(self, device: Device, files: Sequence[Path], config: QuantizationConfig) -> None:
        super().__init__(device, files)
        self._config = config

    def _read_part(self, names: Sequence[str], shape: tuple[int, ...], part: Part) -> Tensor:
        if not any(map(self._is_quantised, names)):
            return super()._read_part(names, shape, part)
        whole = [dense(self._matrix(name, shape), self.device.dtype) for name in names[part[0]]]
        return torch.stack([each[part[1:]] for each in whole])

    def _read_saved_form(self, names: Sequence[str], shape: tuple[int, ...], part: Part) -> Matrix:
        if not all(map(self._is_quantised, names)):
            return super()._read_saved_form(names, shape, part)
        matrices = [_cut(self._matrix(name, shape), name, *part[1:]) for name in names[part[0]]]
        if len(names) > 1 and any(matrix.order is not None for matrix in matrices):
            raise SetupError(f"{names[0]} is in the order of its activations, which is not supported for experts")
        return combined(lambda *each: torch.stack(each), matrices, self.device.dtype)

    def _is_quantised(self, name: str) -> bool:
        return has_scales(name, self._paths)

    def _matrix(self, name: str, shape: tuple[int, ...]) -> Matrix:
        if not self._is_quantised(name):
            return super()._read_part([name], shape, (ALL,))[0]
        read = {"scaled": self._scaled, "awq": self._awq}.get(self._config.layout, self._gptq)
        try:
            matrix = read(name.removesuffix("weight"), *shape)
        except (RuntimeError, LookupError, TypeError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise SetupError(f"{name} is not quantised as config.json says, for {list(shape)}: {error}") from None
        if matrix.shape != shape:
            raise SetupError(f"{name} has the shape {list(matrix.shape)}, but config.json implies {list(shape)}")
        return matrix

    def _saved(self, name: str) -> Tensor:
        if name not in self._paths:
            raise SetupError(f"the checkpoint has no tensor {name}")
        return self._tensor(name, ()).to(self.device.place)

    def _if_saved(self, name: str) -> Tensor | None:
        return self._saved(name) if name in self._paths else None

    def _awq(self, layer: str, outputs: int, inputs: int) -> QuantisedMatrix:
        """Everything is transposed, and a word holds eight outputs."""
        values, zeros = (
            unpack(self._saved(layer + name), 4).unflatten(1, (-1, 8))[..., AWQ_NIBBLES].flatten(1).T
            for name in ("qweight", "qzeros")
        )
        return self._grouped("int4", pack(values, 4), self._saved(layer + "scales").T, zeros)

    def _gptq(self, layer: str, outputs: int, inputs: int) -> QuantisedMatrix:
        """Everything is transposed. The first format takes one from each zero point, after packing them."""
        words = self._saved(layer + "qweight").T
        bits = 32 * words.shape[1] // inputs
        zeros = self._saved(layer + "qzeros") + ONES[bits] * (self._config.layout == "gptq")
        scales = self._saved(layer + "scales").T
        return self._grouped(INTEGERS[bits], words, scales, unpack(zeros, bits).T, self._if_saved(layer + "g_idx"))

    def _scaled(self, layer: str, outputs: int, inputs: int) -> QuantisedMatrix:
        """compressed-tensors' layouts, and FP8 with a scale for each block, for each row or for the whole."""
        inverse = self._if_saved(layer + "weight_scale_inv")  # despite its name, it multiplies the values
        scales = self._saved(layer + "weight_scale") if inverse is None else inverse
        scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
        zeros = self._if_saved(layer + "weight_zero_point")
        encoding: Encoding
        if (words := self._if_saved(layer + "weight_packed")) is not None:
            bits = 32 * words.shape[1] // inputs
            encoding = INTEGERS[bits]
            if zeros is not None and zeros.dtype == torch.int32:
                zeros = unpack(zeros.T, bits).T[:outputs]
            elif zeros is not None:
                zeros = zeros.int() + (1 << bits - 1)
        elif (values := self._saved(layer + "weight")).dtype == torch.int8:
            encoding = "int8"
            words = pack(values.view(torch.uint8) ^ 128, 8)
            zeros = None if zeros is None else zeros.int() + 128
        elif values.dtype == torch.float8_e4m3fn:
            encoding = "fp8"
            words = pack(values, 8)
            zeros = None
        else:
            raise ValueError(f"its values are {values.dtype}")
        block = torch.arange(outputs, device=words.device) // self._span(outputs, len(scales))
        zeros = None if zeros is None else zeros.reshape(scales.shape)[block]
        scales = scales.float() if scales.element_size() == 1 else scales
        return self._grouped(encoding, words, scales[block], zeros, self._if_saved(layer + "weight_g_idx"))

    def _grouped(
        self, encoding: Encoding, words: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor | None = None
    ) -> QuantisedMatrix:
        """`groups` says which each column is in. The columns are sorted by it."""
        matrix = QuantisedMatrix(encoding, words.contiguous(), scales.contiguous(), 0)
        outputs, inputs = matrix.shape
        if words.dtype != torch.int32 or len(scales) != outputs or (zeros is not None and zeros.shape != scales.shape):
            raise ValueError("its values, scales and zero points do not match")
        group = self._span(inputs, scales.shape[1])
        if group >= inputs:
            group = 1 << (inputs - 1).bit_length()
        elif group < 8 or group & (group - 1):
            raise ValueError(f"its groups have {group} columns")
        matrix = replace(matrix, group=group, zeros=None if zeros is None else zeros.to(torch.uint8).contiguous())
        if groups is None or not (groups.diff() < 0).any():
            return matrix
        order = groups.argsort(stable=True)
        if not groups[order].equal(torch.arange(inputs, dtype=groups.dtype, device=groups.device) // group):
            raise ValueError("its groups are of different sizes")
        return replace(matrix, words=pack(unpack(words, matrix.bits)[:, order], matrix.bits), order=order)

    def _span(self, length: int, count: int) -> int:
        """Of each of `count` groups or blocks. The last may be short."""
        for span in (length, 1, *self._config.spans, length // count):
            if span > 0 and math.ceil(length / span) == count:
                return span
        raise ValueError(f"it has {count} scales along {length} weights")


def _cut(matrix: Matrix, name: str, rows: slice = ALL, columns: slice = ALL) -> QuantisedMatrix:
    """A rank's share. If that starts within a group, the groups are divided."""
    assert isinstance(matrix, QuantisedMatrix)
    if rows != ALL:
        matrix = matrix.with_rows(lambda each: each[rows])
    if columns == ALL:
        return matrix
    start, stop, _ = columns.indices(matrix.shape[1])
    per_word = 32 // matrix.bits
    if matrix.order is not None or start % per_word or stop % per_word:
        raise SetupError(f"tensor_parallel_size: the quantised columns of {name} cannot be split that way")
    words = matrix.words[:, start // per_word : stop // per_word]
    if matrix.scales.shape[1] == 1:
        return replace(matrix, words=words)
    group = math.gcd(matrix.group, start, stop)
    kept = torch.arange(start, stop, group, device=words.device) // matrix.group
    return replace(matrix.with_rows(lambda each: each[:, kept], words), group=group)
