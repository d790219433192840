"""Subtitles, as pysubs2 reads them."""

import html
from itertools import pairwise

import pysubs2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnitriton.protocol.transcripts import Segment, Word
from omnitriton.text import subtitles

formats = pytest.mark.parametrize("kind", ["srt", "vtt"])


def segment(text, start, end, words=()):
    return Segment(text, start, end, [], 0, 0, 1, 0, list(words))


def spoken(text, start=0, pace=0.3):
    words = [Word(f" {word}", start + at * pace, start + (at + 1) * pace, 1) for at, word in enumerate(text.split())]
    return segment(f" {text}", start, words[-1].end, words)


def read(kind, *segments):
    """Each cue's times and the text that a player shows."""
    lines = pysubs2.SSAFile.from_string(subtitles.WRITERS[kind](segments), kind)
    texts = [line.text.replace(r"\N", "\n") for line in lines]
    texts = map(html.unescape, texts)
    return [(line.start, line.end, text.replace("\u2060", "")) for line, text in zip(lines, texts, strict=True)]


@formats
def test_a_long_sentence_is_divided_at_its_clause_by_its_words_times(kind):
    text = "The new manager asked a question about the public library, but nobody answered until the meeting had ended."
    assert read(kind, spoken("Good morning.", 1), spoken(text, 3725)) == [
        (1000, 1600, "Good morning."),
        (3_725_000, 3_728_000, "The new manager asked a question\nabout the public library,"),
        (3_728_000, 3_730_400, "but nobody answered until\nthe meeting had ended."),
    ]


def test_slow_speech_is_divided_though_it_would_fit():
    slow = spoken("one two three four five six", pace=2)
    assert read("srt", slow) == [(0, 6000, "one two three"), (6000, 12_000, "four five six")]


def test_text_without_spaces_has_half_as_many_characters_and_no_line_opens_with_a_stop():
    text = "今日は天気が良いので、公園へ散歩に行きました。" * 4
    lines = [line for _, _, cue in read("vtt", segment(text, 0, 12)) for line in cue.split("\n")]
    assert "".join(lines) == text
    assert all(5 < len(line) <= 21 and line[0] not in "、。" for line in lines)


@formats
@pytest.mark.parametrize(
    "text", ["a --> b", "<i>x</i> < y", "R&D &amp; more", r"{\an8} C:\New", "00:00:05,000 --> 00:00:09.000", "7"]
)
def test_text_stays_text(kind, text):
    assert read(kind, segment(text, 0, 1), segment("a\n\n\r\nb", 1, 2)) == [(0, 1000, text), (1000, 2000, "a b")]
    assert subtitles.WRITERS[kind]([segment(text, 0, 1)]).count("-->") == 1


def test_silence_has_no_cues():
    assert (subtitles.srt([segment(" ", 0, 1)]), subtitles.vtt([])) == ("", "WEBVTT\n\n")


TIMES = st.integers(0, 30_000).map(lambda milliseconds: milliseconds / 1000)


@given(st.lists(st.builds(Word, st.text("ab ,\nก字", max_size=50), TIMES, TIMES, st.just(1)), min_size=1, max_size=30))
def test_whatever_the_words_times_cues_are_readable_in_order_and_lose_nothing(words):
    text = "".join(word.word for word in words)
    *cues, following = subtitles.cues([segment(text, 5, 25, words), segment("next", 24, 28)])
    assert "".join("".join(cue.text for cue in cues).split()) == "".join(text.split())
    assert all(earlier.end_ms <= later.start_ms for earlier, later in pairwise([*cues, following]))
    for cue in cues:
        assert 5000 <= cue.start_ms < cue.end_ms <= min(25_000 + 10 * len(cues), cue.start_ms + 7001)
        assert cue.text.count("\n") < 2
        assert all(0 < len(line) + line.count("字") <= 42 for line in cue.text.split("\n"))
