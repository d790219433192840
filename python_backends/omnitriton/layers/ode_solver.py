"""Flow matching's solver: from noise to a spectrogram along a guided velocity, by an explicit Runge-Kutta method."""

import math
from collections.abc import Callable
from itertools import count, pairwise
from typing import NamedTuple

import torch
from torch import Tensor


class Method(NamedTuple):
    """A Butcher tableau."""

    stages: tuple[tuple[float, ...], ...]
    weights: tuple[float, ...]


EULER = Method(((),), (1,))
THREE_EIGHTHS = Method(((), (1 / 3,), (-1 / 3, 1), (1, -1, 1)), (1 / 8, 3 / 8, 3 / 8, 1 / 8))


class Solver:
    """Steps are short near the noise, on a cosine schedule. `times` has one entry for each evaluation."""

    def __init__(self, method: Method, steps: int, guidance: float) -> None:
        grid = [1 - math.cos(math.pi / 2 * step / steps) for step in range(steps + 1)]
        self.times = [start + (end - start) * sum(stage) for start, end in pairwise(grid) for stage in method.stages]
        self._method = method
        self._guidance = guidance
        self._sizes = [end - start for start, end in pairwise(grid)]

    def __call__(self, velocity: Callable[[Tensor, int], Tensor], path: Tensor, known: Tensor) -> Tensor:
        """Fills `path` [batch, frames, evaluations + 1, mels], which starts with noise and ends with the result.

        `velocity` takes a point and the evaluation's index, and gives the batch with its conditions and then without.
        Frames that are `known` [batch, frames] keep the path that they have, so that they are the same context to
        new frames as if all had been solved together.
        """
        x = path[:, :, 0].clone()
        evaluations = count()

        def visit(point: Tensor, at: int) -> Tensor:
            point = torch.where(known[..., None], path[:, :, at], point)
            path[:, :, at] = point
            return point

        for size in self._sizes:
            slopes: list[Tensor] = []
            for stage, at in zip(self._method.stages, evaluations, strict=False):
                guided, free = velocity(visit(_advance(x, slopes, stage, size), at), at).chunk(2)
                slopes.append(torch.lerp(free, guided, 1 + self._guidance))
            x = _advance(x, slopes, self._method.weights, size)
        visit(x, -1)
        return path


def _advance(x: Tensor, slopes: list[Tensor], weights: tuple[float, ...], size: float) -> Tensor:
    for slope, weight in zip(slopes, weights, strict=True):
        x = x.add(slope, alpha=weight * size)
    return x
