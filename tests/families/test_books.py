"""Long texts on the cascade. Slow, so `make soak` runs them."""

import random
import re
import time

import jiwer
import numpy as np
import psutil
import pytest

from omnitriton.client import SAMPLE_RATE
from tests.support import files

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3600)]

WHO = [
    "The old captain",
    "My younger sister",
    "A tired doctor",
    "The village baker",
    "Her best friend",
    "Our new teacher",
]
DID = ["walked slowly past", "painted a picture of", "often talked about", "could not find", "wrote a letter about"]
WHAT = [
    "the wooden bridge",
    "a quiet garden",
    "the empty station",
    "an open window",
    "the northern coast",
    "a small boat",
]
WHEN = ["before the rain began", "while the children were asleep", "and then went home", "because nobody else would"]
ENDING = "At last the purple elephant closed the book."


def book(words):
    draw = random.Random(0)
    sentences = []
    while sum(len(sentence.split()) for sentence in sentences) < words:
        sentences.append("{} {} {}, {}.".format(*map(draw.choice, (WHO, DID, WHAT, WHEN))))
    return " ".join([*sentences, ENDING])


def plain(text):
    return " ".join(re.findall(r"[a-z]+", text.lower()))


def read_aloud(server, text, keep):
    """The audio if it is kept, and the peak memory of all the server's processes."""
    processes = [(root := psutil.Process(server.process.pid)), *root.children()]
    peak = 0
    audio = []
    progress = []
    for chunk in server.client.speak(text, seed=1):
        audio += [chunk.audio] * keep
        if chunk.progress:
            progress.append(chunk.progress)
            peak = max(peak, sum(process.memory_info().rss for process in processes))
    assert (chunk.finish_reason, progress[-1]) == ("stop", 1)
    return audio, peak


def test_whisper_hears_a_2000_word_text_and_ten_times_that_takes_little_more_memory(cascade):
    cascade.client.speak(book(20)).result()
    audio, peak = read_aloud(cascade, text := book(2000), keep=True)
    _, peak_of_long = read_aloud(cascade, book(20_000), keep=False)
    heard = cascade.client.transcribe(files.wav(np.concatenate(audio), SAMPLE_RATE), language="en").result().text
    errors = jiwer.wer(plain(text), plain(heard))
    print(f"\nWord error rate {errors:.1%}; peak memory {peak / 1e6:.0f} MB, and {peak_of_long / 1e6:.0f} MB")
    assert errors < 0.1
    assert plain(ENDING) in plain(heard)
    assert peak_of_long < 1.2 * peak


def test_the_first_audio_of_a_text_does_not_depend_on_its_length(cascade):
    """The times are printed, not judged."""
    texts = {words: book(words) for words in (2000, 20_000)}
    times = {2000: [], 20_000: []}
    firsts = set()
    for words in [*texts] * 21:
        started = time.monotonic()
        firsts.add(
            next(chunk.audio for chunk in cascade.client.speak(texts[words], seed=1) if len(chunk.audio)).tobytes()
        )
        times[words].append(time.monotonic() - started)
        cascade.wait_until_idle()
    print("\nMedian first audio:", {words: f"{np.median(each) * 1e3:.0f} ms" for words, each in times.items()})
    assert len(firsts) == 1
