"""What a benchmark asks for."""

import random
import string
from dataclasses import dataclass
from typing import Any, NamedTuple

from omnitriton.bench.recordings import recording
from omnitriton.bench.request import Detail, Request, Task
from omnitriton.protocol.lazy import lazy

photo = lazy("omnitriton.bench.photos:photo")  # the SDK alone has no Pillow


SUBJECTS = ["the river", "a small town", "an old clock", "the night train", "a winter garden", "the harbour"]
EVENTS = ["changes with the seasons", "keeps its secrets", "wakes before dawn", "outlasts its makers", "draws a crowd"]

AUDIO_RATE = 16_000
REF_AUDIO_RATE = 24_000
WORDS_A_SECOND = 3


class Seconds(NamedTuple):
    """Each recording's length is sampled uniformly from this range."""

    shortest: float
    longest: float


class Size(NamedTuple):
    width: int
    height: int


QUESTION = Seconds(3, 8)
RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 24},
        "year": {"type": "integer", "minimum": 1000, "maximum": 2100},
        "kind": {"enum": ["place", "thing", "event"]},
        "open": {"type": "boolean"},
        "note": {"type": "string", "maxLength": 80},
    },
    "required": ["name", "year", "kind", "open", "note"],
    "additionalProperties": False,
}


@dataclass(frozen=True)
class Workload:
    """The settings from which each client process makes its requests. It is frozen, so any thread may read it.

    Lengths that are given are forced, which random weights need. No two requests share a prompt or any media.
    """

    task: Task = "chat"
    streams: int = 1  # clients, each of which sends its next request when its last has ended
    requests: int = 4  # for each client, or with `rate` in all. With `turns`, it counts conversations
    words: int | None = None  # random three-letter words, in place of a sentence
    tokens: int | None = None  # of a reply, or of each window of a transcript
    frames: int | None = None
    rate: float | None = None  # requests a second, sent at random times whether or not earlier ones have ended
    audio: Seconds | None = None  # a recording. It takes the place of the text, unless `words` is given
    image: Size | None = None
    detail: Detail | None = None
    turns: int = 1  # each is sent with the whole conversation so far
    ref_audio: Seconds | None = None  # a clip to clone
    structured: bool = False  # replies follow a JSON schema

    @property
    def total(self) -> int:
        return self.turns * (self.requests if self.rate else self.requests * self.streams)

    def request(self, rng: random.Random) -> Request:
        request = Request(self.task, self.parameters(rng))
        if self.words or not self.audio:
            request.text = self.prompt(rng)
        if self.audio:
            request.audio_seconds = rng.uniform(*self.audio)
            request.audio = recording(request.audio_seconds, AUDIO_RATE, rng)
        if self.image:
            request.image = photo(*self.image, rng)
            request.detail = self.detail
        if self.ref_audio:
            seconds = rng.uniform(*self.ref_audio)
            request.ref_audio = recording(seconds, REF_AUDIO_RATE, rng)
            request.ref_text = _words(max(1, round(WORDS_A_SECOND * seconds)), rng)
        return request

    def prompt(self, rng: random.Random) -> str:
        if self.words:
            return _words(self.words, rng)
        subject = rng.choice(SUBJECTS)
        event = rng.choice(EVENTS)
        return f"Story {rng.randrange(1000)} tells how {subject} {event}, and why it matters."

    def parameters(self, rng: random.Random) -> dict[str, Any]:
        if self.task == "transcribe":
            return {"min_tokens": self.tokens, "max_tokens": self.tokens} if self.tokens else {}
        given: dict[str, Any] = {"seed": rng.getrandbits(31)}
        if self.frames and self.task != "text":
            given["talker"] = {"min_tokens": self.frames, "max_tokens": self.frames}
        if self.task != "speech":
            # Sampled, since greedy random weights would steer every stream onto the same tokens and experts.
            given |= {"max_tokens": self.tokens or 64, "ignore_eos": bool(self.tokens), "temperature": 0.7}
            given["modalities"] = ["text"] if self.task == "text" else ["text", "audio"]
        if self.structured:  # each record takes several tokens, so `max_tokens` always ends the list
            schema = {"type": "array", "items": RECORD, "minItems": given["max_tokens"]}
            given |= {
                "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
                "ignore_eos": False,
            }
        return given


def _words(count: int, rng: random.Random) -> str:
    return "".join(" " + "".join(rng.choices(string.ascii_lowercase, k=3)) for _ in range(count))
