"""What a benchmark asks for."""

import random
import string
from dataclasses import dataclass
from typing import Any, Literal

SUBJECTS = ["the river", "a small town", "an old clock", "the night train", "a winter garden", "the harbour"]
EVENTS = ["changes with the seasons", "keeps its secrets", "wakes before dawn", "outlasts its makers", "draws a crowd"]

Task = Literal["chat", "text", "speech"]


@dataclass(frozen=True)
class Workload:
    """Lengths that are given are forced, which random weights need. No two requests share a prompt."""

    task: Task = "chat"
    streams: int = 1  # clients, each of which sends its next request when its last has ended
    requests: int = 4  # for each client, or with `rate` in all
    words: int | None = None  # random three-letter words, in place of a sentence
    tokens: int | None = None
    frames: int | None = None
    rate: float | None = None  # requests a second, sent at random times whether or not earlier ones have ended

    @property
    def total(self) -> int:
        return self.requests if self.rate else self.requests * self.streams

    def prompt(self, draw: random.Random) -> str:
        if self.words:
            return "".join(" " + "".join(draw.choices(string.ascii_lowercase, k=3)) for _ in range(self.words))
        subject, event = draw.choice(SUBJECTS), draw.choice(EVENTS)
        return f"Story {draw.randrange(1000)} tells how {subject} {event}, and why it matters."

    def parameters(self, draw: random.Random) -> dict[str, Any]:
        given: dict[str, Any] = {"seed": draw.getrandbits(31)}
        if self.frames and self.task != "text":
            given["talker"] = {"min_tokens": self.frames, "max_tokens": self.frames}
        if self.task != "speech":
            # Sampled, since greedy random weights would steer every stream onto the same tokens and experts.
            given |= {"max_tokens": self.tokens or 64, "ignore_eos": bool(self.tokens), "temperature": 0.7}
            given["modalities"] = ["text"] if self.task == "text" else ["text", "audio"]
        return given
