"""Latents as a DiT's tokens, and back."""

from torch import Tensor

PATCH = 2  # latents along a token's side


def to_tokens(latents: Tensor) -> Tensor:
    """From [channels, rows, columns] to a grid of tokens, in each of which the channels come last."""
    return latents.unflatten(2, (-1, PATCH)).unflatten(1, (-1, PATCH)).permute(1, 3, 2, 4, 0).flatten(2)


def to_latents(tokens: Tensor) -> Tensor:
    return tokens.unflatten(2, (PATCH, PATCH, -1)).permute(4, 0, 2, 1, 3).flatten(3).flatten(1, 2)
