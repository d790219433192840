"""The last step of every code2wav: samples are brought to the speed asked for, and go to the front."""

from contextlib import suppress
from typing import Any

import numpy as np

from omnitriton.families.playback import Playback
from omnitriton.messages import Audio
from omnitriton.topology import SAMPLE_RATE
from omnitriton.worker import Port

SLICE = 960  # samples: atempo holds back as much as it is given at a time
SILENCE = bytes(2 * SAMPLE_RATE // 5)  # for text with nothing in it to say: some clients fail on no audio at all


class Output:
    def __init__(self, port: Port, speed: float) -> None:
        self.playback, self._port = Playback(speed), port
        self._tempo = None if speed == 1 else Tempo(speed)

    def send(self, pcm: bytes) -> None:
        if pcm:
            self.playback.add(len(pcm) / 2 / SAMPLE_RATE)
            self._reply(self._tempo.push(pcm) if self._tempo else pcm)

    def finish(self) -> None:
        if not self.playback.started:
            self._reply(SILENCE)
        elif self._tempo:
            self._reply(self._tempo.flush())
        self._port.finish()

    def _reply(self, pcm: bytes) -> None:
        if pcm:
            self._port.reply(Audio(pcm))


class Tempo:
    """Changes speed and keeps pitch, with FFmpeg's atempo. Two in a row, since one is good from 0.5 to 2 only."""

    def __init__(self, speed: float) -> None:
        import av

        self._av, self._speed, self._taken, self._given = av, speed, 0, 0
        self._graph: Any = av.filter.Graph()
        source = self._graph.add("abuffer", sample_rate=str(SAMPLE_RATE), sample_fmt="s16", channel_layout="mono")
        steps = [self._graph.add("atempo", str(speed**0.5)) for _ in range(2)]
        self._graph.link_nodes(source, *steps, self._graph.add("abuffersink")).configure()

    def push(self, pcm: bytes) -> bytes:
        self._taken += len(pcm) // 2
        self._given += len(out := self._run(pcm)) // 2
        return out

    def flush(self) -> bytes:
        """The rest. Silence pushes it out, and the cut makes the whole length exact."""
        owed = 2 * max(0, round(self._taken / self._speed) - self._given)
        return self._run(bytes(2 * SAMPLE_RATE))[:owed].ljust(owed, b"\0")

    def _run(self, pcm: bytes) -> bytes:
        samples, pieces = np.frombuffer(pcm, np.int16), []
        for at in range(0, len(samples), SLICE):
            frame = self._av.AudioFrame.from_ndarray(samples[None, at : at + SLICE], "s16", "mono")
            frame.sample_rate = SAMPLE_RATE
            self._graph.push(frame)
            with suppress(BlockingIOError):
                while True:
                    pieces.append(self._graph.pull().to_ndarray().tobytes())
        return b"".join(pieces)
