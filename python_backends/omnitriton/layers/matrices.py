"""What a decoder does to its matrices as they load, whether they are plain or quantised."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from omnitriton.kernels.operands import Matrix, QuantisedMatrix
from omnitriton.ops.quantised import dense


def combined(function: Callable[..., Tensor], matrices: Sequence[Matrix], dtype: torch.dtype) -> Matrix:
    """`function` joins or reorders whole rows. Matrices that are not quantised alike become plain ones of `dtype`."""
    first = matrices[0]
    alike = [each for each in matrices if isinstance(each, QuantisedMatrix) and _are_alike(first, each)]
    if len(alike) < len(matrices):
        return function(*(dense(each, dtype) for each in matrices))
    words = function(*(each.words for each in alike))
    scales = function(*(each.scales for each in alike))
    zeros = None if alike[0].zeros is None else function(*(each.zeros for each in alike))
    return replace(alike[0], words=words, scales=scales, zeros=zeros)


def with_gain(matrix: Matrix, gain: Tensor) -> Matrix:
    """Each column times its gain. A quantised matrix keeps the gain apart, so that its values stay exact."""
    return replace(matrix, gain=gain) if isinstance(matrix, QuantisedMatrix) else matrix * gain


def _are_alike(first: Matrix, second: QuantisedMatrix) -> bool:
    if not isinstance(first, QuantisedMatrix):
        return False
    forms = [(each.encoding, each.group, each.zeros is None, each.order is None) for each in (first, second)]
    return forms[0] == forms[1] and (first.order is None or second.order is None or first.order.equal(second.order))
