"""A window's tokens to words and sentences, with their times in the recording."""

import math
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

import numpy as np

from omnitriton.families.whisper.alignment import token_starts
from omnitriton.families.whisper.speech_filter import SHORTEST_SPEECH
from omnitriton.families.whisper.transcriber import Decoded
from omnitriton.families.whisper.vocabulary import Vocabulary
from omnitriton.families.whisper.windows import SpeechWindow
from omnitriton.media.vad import FRAME, RATE
from omnitriton.protocol.transcripts import Segment, Word
from omnitriton.text.segmenter import NOT_AN_END, SENTENCE_END

FRAME_SECONDS = FRAME / RATE
SHORTEST_PAUSE = 8  # frames
MARGIN = 0.1  # seconds of a pause that a word may take
LONG_PAUSE = 0.8  # seconds, which end a segment even within a sentence


class _Phrases(NamedTuple):
    """The runs of speech between a window's pauses, in seconds."""

    starts: np.ndarray  # in the window
    ends: np.ndarray
    shifts: np.ndarray  # from there to the recording

    @classmethod
    def of(cls, window: SpeechWindow) -> "_Phrases":
        spoken = np.flatnonzero(window.is_speech if window.is_speech.any() else ~window.is_speech)
        breaks = np.diff(window.frames[spoken]) > SHORTEST_PAUSE
        firsts = spoken[np.append(True, breaks)]
        lasts = spoken[np.append(breaks, True)]
        lengths = lasts + 1 - firsts
        is_phrase = lengths >= min(SHORTEST_SPEECH, lengths.max())  # and not a click
        firsts = firsts[is_phrase]
        lasts = lasts[is_phrase]
        starts = np.maximum(firsts * FRAME_SECONDS - MARGIN, 0)
        ends = np.minimum((lasts + 1) * FRAME_SECONDS + MARGIN, window.seconds)
        return cls(starts, ends, (window.frames[firsts] - firsts) * FRAME_SECONDS)

    def place(self, text: str, tokens: slice, start: float, end: float) -> "_Placed":
        """Attention gives a pause to a word beside it, so a word belongs to the phrase that holds most of it."""
        at = (np.minimum(self.ends, end) - np.maximum(self.starts, start)).argmax()
        times = np.array([start, end])
        audible = times.clip(self.starts[at], self.ends[at])
        return _Placed(text, tokens, *(np.append(times, audible) + self.shifts[at]).round(3).tolist())


class _Placed(NamedTuple):
    """A word, with its times in the recording."""

    text: str
    tokens: slice
    start: float
    end: float
    audible_start: float  # these two leave out any pause
    audible_end: float


def segments(vocabulary: Vocabulary, window: SpeechWindow, decoded: Decoded, with_words: bool) -> list[Segment]:
    """Their texts join into `decoded.text`."""
    assert decoded.affinities is not None
    edges = [*token_starts(decoded.affinities), window.seconds]
    phrases = _Phrases.of(window)
    words = [
        phrases.place(text, tokens, edges[tokens.start], edges[tokens.stop])
        for text, tokens in vocabulary.words(decoded.tokens)
    ]
    return [_segment(sentence, decoded, with_words) for sentence in _sentences(words)]


def _segment(words: list[_Placed], decoded: Decoded, with_words: bool) -> Segment:
    """It starts and ends with its speech, and its words lie within it."""
    start = words[0].audible_start
    end = words[-1].audible_end
    tokens = slice(words[0].tokens.start, words[-1].tokens.stop)

    def timed(word: _Placed) -> Word:
        probability = fmean(map(math.exp, decoded.logprobs[word.tokens]))
        return Word(word.text, min(max(word.start, start), end), min(max(word.end, start), end), round(probability, 4))

    return Segment(
        text="".join(word.text for word in words),
        start=start,
        end=end,
        tokens=decoded.tokens[tokens],
        avg_logprob=fmean(decoded.logprobs[tokens]),
        temperature=decoded.temperature,
        compression_ratio=decoded.compression_ratio,
        no_speech_prob=decoded.no_speech_prob,
        words=[timed(word) for word in words if with_words],
    )


def _sentences(words: list[_Placed]) -> Iterator[list[_Placed]]:
    first = 0
    for end, word in enumerate(words, 1):
        if end == len(words) or _ends_segment(word, words[end]):
            yield words[first:end]
            first = end


def _ends_segment(word: _Placed, following: _Placed) -> bool:
    if following.audible_start - word.audible_end >= LONG_PAUSE:
        return True
    is_stop = SENTENCE_END.search(f"{word.text} ") and not NOT_AN_END.search(f"-{word.text}")  # "-": it opens no list
    return bool(is_stop) and not following.text.lstrip()[:1].islower()
