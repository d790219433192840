"""A transcript with its times, which are seconds from the recording's start. The SDK exports these."""

from msgspec import Struct


class Word(Struct, frozen=True):
    word: str  # with its punctuation, and the space before it
    start: float
    end: float
    probability: float


class Segment(Struct, frozen=True):
    """A sentence, or what of one lies between long pauses. The segments' texts join into the whole transcript."""

    text: str
    start: float
    end: float
    tokens: list[int]
    avg_logprob: float
    temperature: float  # these three are of its whole window
    compression_ratio: float
    no_speech_prob: float
    words: list[Word] = []
