"""When each token was said, from the cross-attention of the heads that follow the sound."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

ROW_SECONDS = 0.02  # of the encoder's output
MEDIAN_ROWS = 7
MOST_HEADS = 24  # for a checkpoint that names none


def alignment_heads(config: Any, generation: dict[str, Any]) -> list[tuple[int, int]]:
    """Layer and head, in order. A checkpoint that names none gets some from the upper half of its decoder."""
    layers = config.decoder_layers
    every = [(layer, head) for layer in range(layers) for head in range(config.decoder_attention_heads)]
    named = generation.get("alignment_heads") or []
    upper = [pair for pair in every if pair[0] >= layers // 2]
    return [pair for pair in every if list(pair) in named] or upper[:: -(-len(upper) // MOST_HEADS)]


def affinity(queries: Tensor, keys: Tensor, rows: int) -> Tensor:
    """From [heads, tokens, width] and [heads, all rows, width], how well each token fits each of the first `rows`."""
    scores = queries.float() @ keys.float().mT * queries.shape[-1] ** -0.5
    weights = scores.softmax(-1)[..., :rows]
    spread = weights.std(1, correction=0, keepdim=True).clamp_(min=torch.finfo(torch.float32).tiny)
    weights = (weights - weights.mean(1, keepdim=True)) / spread
    if rows > MEDIAN_ROWS:
        weights = _median(F.pad(weights, (MEDIAN_ROWS // 2,) * 2, mode="reflect").unfold(-1, MEDIAN_ROWS, 1))
    return weights.mean(0)


def _median(values: Tensor) -> Tensor:
    """Over the last axis, by passes of a bubble sort. For seven values, `torch.median` is ten times as slow."""
    left = list(values.unbind(-1))
    for _ in range(values.shape[-1] // 2 + 1):
        largest = left.pop()
        for at, other in enumerate(left):
            left[at] = torch.minimum(largest, other)
            largest = torch.maximum(largest, other)
    return largest


def token_starts(affinities: np.ndarray) -> np.ndarray:
    """In seconds, where the best monotonic path through [tokens, rows] enters each token: dynamic time warping."""
    tokens, rows = affinities.shape
    sums = np.cumsum(affinities, 1, dtype=np.float64)
    best = np.empty((tokens, rows))  # of the paths that end in each cell
    entries = np.empty((tokens, rows))  # of those that enter the token there, less the token's sum before that row
    best[0] = sums[0]
    for token in range(1, tokens):
        diagonal = np.concatenate([[-np.inf], best[token - 1, :-1]])
        entries[token] = np.maximum(best[token - 1], diagonal) - (sums[token] - affinities[token])
        best[token] = np.maximum.accumulate(entries[token]) + sums[token]
    starts = np.zeros(tokens)
    row = rows - 1
    for token in range(tokens - 1, 0, -1):
        row = int(entries[token, : row + 1].argmax())
        starts[token] = row * ROW_SECONDS
        if row and best[token - 1, row - 1] > best[token - 1, row]:
            row -= 1
    return starts
