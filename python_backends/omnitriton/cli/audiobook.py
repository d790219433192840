"""A text as an M4B audiobook. Each chapter is a request of its own, so that its times are exact."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import numpy as np

from omnitriton.client import Chunk
from omnitriton.protocol.lazy import lazy
from omnitriton.text import pauses

av = lazy("av")
split_chapters = lazy("omnitriton.text.chapters:split_chapters")  # every other command starts sooner without its rules

BIT_RATE = 64_000


class Audiobook:
    """Owns a book's chapters, and the sample at which each has started."""

    def __init__(self, text: str, title: str) -> None:
        self.title = title
        self.starts: dict[int, str] = {}
        self._chapters = split_chapters(text, title)

    def spoken(self, speak: Callable[[str], Iterable[Chunk]], rate: int) -> Iterator[Chunk]:
        """The chapters' replies as one, with a pause after each."""
        total = sum(len(chapter.text) for chapter in self._chapters)
        done = 0
        samples = 0
        reasons = set()
        gap = np.zeros(round(pauses.SCENE * rate), np.int16)
        for title, text in self._chapters:
            self.starts[samples] = title
            for chunk in speak(text):
                reasons.add(chunk.finish_reason)
                audio = np.concatenate([chunk.audio, gap]) if chunk.finish_reason else chunk.audio
                samples += len(audio)
                fraction = 1 if chunk.finish_reason else chunk.progress
                yield replace(
                    chunk, audio=audio, finish_reason=None, progress=fraction and (done + fraction * len(text)) / total
                )
            done += len(text)
        yield Chunk(finish_reason="length" if "length" in reasons else "stop")


@contextmanager
def m4b_writer(path: Path, book: Audiobook | None, rate: int) -> Iterator[Callable[[np.ndarray], None]]:
    """After a failure, the file still plays, and has the chapters so far."""
    with av.open(path, "w", "ipod", options={"brand": "M4B "}) as container:
        stream = container.add_stream("aac", rate, layout="mono", bit_rate=BIT_RATE)
        container.metadata.update({"title": book.title} if book else {})
        written = 0

        def write(samples: np.ndarray) -> None:
            nonlocal written
            frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
            frame.sample_rate = rate
            frame.pts = written
            written += len(samples)
            container.mux(stream.encode(frame))

        try:
            yield write
        finally:
            container.mux(stream.encode(None))
            titles = book.starts if book else {}
            spans = enumerate(pairwise([*(start for start in titles if start < written), written]))
            unit = Fraction(1, rate)
            container.set_chapters(
                [
                    {"id": at, "start": start, "end": end, "time_base": unit, "metadata": {"title": titles[start]}}
                    for at, (start, end) in spans
                ]
            )
