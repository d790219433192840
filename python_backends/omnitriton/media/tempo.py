"""Speech at another speed."""

from contextlib import suppress
from typing import Any

import numpy as np

from omnitriton.protocol.lazy import lazy
from omnitriton.protocol.topology import SAMPLE_RATE

av = lazy("av")


SLICE = 960  # samples: atempo holds back as much as it is given at a time


class Tempo:
    """Changes speed and keeps pitch, with FFmpeg's atempo. Two in a row, since one is good from 0.5 to 2 only."""

    def __init__(self, speed: float, rate: int = SAMPLE_RATE) -> None:
        self._rate = rate
        self._speed = speed
        self._samples_in = 0
        self._samples_out = 0
        self._graph: Any = av.filter.Graph()
        source = self._graph.add("abuffer", sample_rate=str(rate), sample_fmt="s16", channel_layout="mono")
        steps = [self._graph.add("atempo", str(speed**0.5)) for _ in range(2)]
        self._graph.link_nodes(source, *steps, self._graph.add("abuffersink")).configure()

    def push(self, pcm: bytes) -> bytes:
        self._samples_in += len(pcm) // 2
        out = self._run(pcm)
        self._samples_out += len(out) // 2
        return out

    def flush(self) -> bytes:
        """The rest. Silence pushes it out, and the cut makes the whole length exact."""
        remaining = 2 * max(0, round(self._samples_in / self._speed) - self._samples_out)
        return self._run(bytes(2 * self._rate))[:remaining].ljust(remaining, b"\0")

    def _run(self, pcm: bytes) -> bytes:
        samples = np.frombuffer(pcm, np.int16)
        pieces = []
        for at in range(0, len(samples), SLICE):
            frame = av.AudioFrame.from_ndarray(samples[None, at : at + SLICE], "s16", "mono")
            frame.sample_rate = self._rate
            self._graph.push(frame)
            with suppress(BlockingIOError):
                while True:
                    pieces.append(self._graph.pull().to_ndarray().tobytes())
        return b"".join(pieces)
