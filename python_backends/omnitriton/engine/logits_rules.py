"""What one generation does to its logits, beyond its sampler's row."""

from array import array
from collections.abc import Mapping
from typing import NamedTuple

from llguidance import LLMatcher


class Logprobs(NamedTuple):
    """Of one sample, by the model's own distribution."""

    sampled: float
    top: list[tuple[int, float]]  # the likeliest tokens, likeliest first


class LogitsRules:
    """Owns a grammar's state, a bias and penalties. Once its generation is added, only the engine thread touches it."""

    def __init__(
        self,
        matcher: LLMatcher | None,
        bias: Mapping[int, float],
        presence_penalty: float,
        frequency_penalty: float,
        top_logprobs: int | None,
    ) -> None:
        """With `top_logprobs` None, it wants no log probabilities."""
        self.matcher = matcher
        self.top_logprobs = top_logprobs
        self.logprobs: Logprobs | None = None  # of its latest sample
        self.tokens = array("q", bias.keys())
        self.offsets = array("f", bias.values())  # that are added to those tokens' logits
        self._presence_penalty = presence_penalty
        self._frequency_penalty = frequency_penalty
        self._places: dict[int, int] = {}  # in `tokens`, of those that it has sampled

    def accept(self, token: int) -> None:
        if self.matcher:
            self.matcher.consume_token(token)
        if not (self._presence_penalty or self._frequency_penalty):
            return
        if token not in self._places:
            self._places[token] = len(self.tokens)
            self.tokens.append(token)
            self.offsets.append(-self._presence_penalty)
        self.offsets[self._places[token]] -= self._frequency_penalty
