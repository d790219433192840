"""What a family gives the talker to open each passage with."""

from collections import deque
from typing import NamedTuple

import numpy as np

from omnitriton.engine.generation import Injection
from omnitriton.engine.sequence import Row
from omnitriton.protocol.messages import Code2WavRequest
from omnitriton.protocol.parameters import Parameters

Codes = list[list[int]]
NO_TEXT = -1  # in place of a token, in a row that has only a sample


class TalkerPrompt(NamedTuple):
    rows: list[Row]
    positions: np.ndarray | None = None
    injections: tuple[Injection, ...] = ()
    vectors: dict[int, bytes] | None = None  # these two as in `Generation`
    history: tuple[int, ...] = ()


class PromptBuilder:
    """Who speaks, as the rows that open each passage."""

    priming: Codes | None = None  # frames that the codec takes first, and does not play

    def build(self, text: deque[int], ended: bool) -> TalkerPrompt | None:
        """Takes the tokens that belong in the prompt off `text`. None if it needs more of them."""
        raise NotImplementedError

    def code2wav_request(self, parameters: Parameters) -> Code2WavRequest:
        """What opens the stream in code2wav."""
        return Code2WavRequest(speed=parameters.speed, unplayed=len(self.priming or ()))

    def remember(self, tokens: list[int], codes: Codes) -> None:
        """A passage has been spoken to its end."""
