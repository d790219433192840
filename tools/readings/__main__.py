"""The text front end's figures in docs/text.md.

python -m tools.readings           scores the words that a Piper voice is given, and times the front end
python -m tools.readings --listen  also has wav2vec2 spell out what the voice says for every tenth sentence
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

from omnitriton.protocol.lazy import lazy
from omnitriton.text.front_end import FrontEnd, TextRules
from omnitriton.text.spoken_text import SpokenText
from tools.readings.sets import read_set

listen = lazy("tools.readings.listening:listen")

PLAIN = "The old captain walked slowly past the wooden bridge, and then he went home before the rain began to fall."
SEGMENTERS = {
    "a clause": SpokenText.clauses,
    "a passage": SpokenText.passages,
    "a word": partial(SpokenText.words, low_latency=False),
}


def score(rules: TextRules, name: str) -> None:
    sentences = read_set(name)
    said = [rules.preview(sentence.text, language="en-us") for sentence in sentences]
    wrong = [(each.text, words) for each, words in zip(sentences, said, strict=True) if not each.accepts(words)]
    for text, words in wrong:
        print(f"  {text!r}\n    {words!r}")
    print(f"{name}: {len(sentences) - len(wrong)} of {len(sentences)} are right")


def first_piece(front_end: Callable[[], FrontEnd], segmented: Callable[[FrontEnd], SpokenText], text: str) -> float:
    """The median, in milliseconds."""
    times = []
    for _ in range(500):
        started = time.perf_counter()
        spoken = segmented(front_end())
        spoken.add(text)
        spoken.close()
        spoken.next()
        times.append(time.perf_counter() - started)
    return 1e3 * statistics.median(times)


def time_front_end(rules: TextRules) -> None:
    for piece, segmented in SEGMENTERS.items():
        off, markup, full = (
            first_piece(partial(rules.front_end, level), segmented, PLAIN) for level in ("off", "markup", "full")
        )
        print(f"Before {piece} of a plain sentence: {markup - off:.3f} ms more with markup, {full - off:.3f} with full")
    chapter = "\n\n".join(f"{PLAIN} {PLAIN}\n{sentence.text}" for sentence in read_set("tuning")[:100])
    rules.preview(chapter)
    for copies in (1, 10, 100):
        started = time.process_time()
        rules.preview(chapter * copies, language="en-us")
        print(f"{len(chapter) * copies:,} characters: {time.process_time() - started:.2f} s")


if __name__ == "__main__":
    text_rules = TextRules(None, reads_numbers=False)
    for set_name in ("tuning", "held_out"):
        score(text_rules, set_name)
    time_front_end(text_rules)
    if "--listen" in sys.argv:
        listen(text_rules, read_set("held_out")[::10])
