"""A recording to windows of its speech, cut at pauses. It is decoded as it is needed, so little of it is in memory."""

from collections import deque
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from omnitriton.families.whisper.speech_filter import Frame, SpeechFilter
from omnitriton.media.audio import QUIET, sound_blocks
from omnitriton.media.vad import FRAME, RATE, VoiceActivity, levelled
from omnitriton.protocol.messages import Attachment
from omnitriton.stages.encoder.pool import DecodePool, Slices
from omnitriton.stages.encoder.worker import is_short_audio
from omnitriton.stages.tasks import wait

BLOCK = 960 * FRAME  # samples that one thread searches for speech
BLOCKS_AT_ONCE = 4
WARM_UP = 32  # frames of the block before, which give the voice-activity model its state
SHORTEST_REST = 0.1  # of a window: with a scrap of sound to itself, Whisper invents words
SEARCHED = 1 / 3  # of a window, at its end
AS_QUIET = 0.1  # of the way from the quietest stretch to a usual one
PAUSE = np.hanning(19)  # over frames, so that a sentence's end wins over a gap between words


class SpeechWindow(NamedTuple):
    samples: np.ndarray
    frames: np.ndarray  # the number in the recording of each `FRAME` of them
    is_speech: np.ndarray  # for each of those
    last: bool

    @property
    def seconds(self) -> float:
        return len(self.samples) / RATE

    @property
    def is_silent(self) -> bool:
        return max(self.samples.max(), -self.samples.min()) < QUIET

    def split(self, cuts: list[int]) -> list["SpeechWindow"]:
        """At these frames. None of the pieces counts as the recording's last."""
        samples = np.split(self.samples, [cut * FRAME for cut in cuts])
        parts = zip(samples, np.split(self.frames, cuts), np.split(self.is_speech, cuts), strict=True)
        return [SpeechWindow(*part, last=False) for part in parts]


class WindowCutter:
    """Owns the frames that are in no window yet. One thread at a time may call it."""

    def __init__(self, longest: int) -> None:
        """`longest` is in samples."""
        self.frames: list[Frame] = []
        self._longest = longest
        self._capacity = longest // FRAME
        self._shortest_rest = round(SHORTEST_REST * self._capacity)

    def take(self, ended: bool) -> SpeechWindow | None:
        """None if it needs more frames, or has none left."""
        count = len(self.frames)
        if not count or not (ended or count > self._capacity + self._shortest_rest):
            return None
        if (count - 1) * FRAME + len(self.frames[-1].samples) > self._longest:
            count = self._quietest(min(self._capacity, count - self._shortest_rest))
        numbers, samples, _, is_speech = zip(*self.frames[:count], strict=True)
        del self.frames[:count]
        return SpeechWindow(np.concatenate(samples), np.array(numbers), np.array(is_speech), not self.frames)

    def _quietest(self, end: int) -> int:
        """The latest pause that is about as quiet as any, since fewer windows take less time."""
        activities = [frame.activity for frame in self.frames[: end + len(PAUSE)]]
        smoothed = np.convolve(activities, PAUSE, "same")
        backwards = smoothed[end - int(SEARCHED * self._capacity) : end + 1][::-1]
        quiet = backwards.min() + AS_QUIET * (np.median(backwards) - backwards.min())
        latest = int((backwards <= quiet).argmax())
        return end - latest - int(backwards[latest : latest + len(PAUSE) // 2].argmin())


class _Block(NamedTuple):
    frames: list[np.ndarray]  # the recording's last may be short
    scores: Future[tuple[np.ndarray, np.ndarray]]  # each frame's probability of speech, and its loudness


class WindowReader:
    """Owns one recording's decoder and its frames that are in no window yet. The engine thread calls `next`.

    The pool's threads run `_read`, one at a time, and score its blocks side by side.
    """

    def __init__(self, file: Attachment, longest: int, pool: DecodePool, vad_filter: bool) -> None:
        self.samples = 0  # that have been decoded
        self._pool = pool
        self._score = _score if vad_filter else _score_all_as_speech
        self._sound = sound_blocks(file, RATE)
        self._rest = np.empty(0, np.float32)
        self._earlier = np.empty((0, FRAME), np.float32)
        self._filter = SpeechFilter()
        self._cutter = WindowCutter(longest)
        self._blocks: deque[_Block] = deque()
        self._reading: Future[tuple[list[_Block], bool]] | None = pool.run(self._read(), is_short_audio(file))

    async def next(self) -> SpeechWindow | None:
        """None after the last."""
        while self._blocks or self._reading:
            if window := self._cutter.take(ended=False):
                return window
            if self._blocks:
                frames, scores = self._blocks.popleft()
                self._cutter.frames += self._filter.add(frames, *await wait(scores))
            elif self._reading:
                blocks, ended = await wait(self._reading)
                self._blocks += blocks
                self._reading = None if ended else self._pool.run(self._read())
        self._cutter.frames += self._filter.finish()
        return self._cutter.take(ended=True)

    def _read(self) -> Slices[tuple[list[_Block], bool]]:
        """The next blocks, and whether the recording has ended."""
        blocks = []
        for _ in range(BLOCKS_AT_ONCE):
            pieces = [self._rest]
            count = len(self._rest)
            while count < BLOCK and (piece := next(self._sound, None)) is not None:
                pieces.append(piece)
                count += len(piece)
                yield
            samples, self._rest = np.split(np.concatenate(pieces), [BLOCK])
            if count:
                blocks.append(self._block(samples))
            if count < BLOCK:
                return blocks, True
        return blocks, False

    def _block(self, samples: np.ndarray) -> _Block:
        padding = -len(samples) % FRAME
        frames = np.pad(samples, (0, padding)).reshape(-1, FRAME)
        scores = self._pool.call(self._score, frames, self._earlier)
        self._earlier = frames[-WARM_UP:]
        self.samples += len(samples)
        return _Block([*frames[:-1], frames[-1, : FRAME - padding]], scores)


def _score(frames: np.ndarray, earlier: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    probabilities = VoiceActivity()(levelled(np.concatenate([earlier, frames])))
    return probabilities[len(earlier) :], frames.std(1)


def _score_all_as_speech(frames: np.ndarray, _: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.ones(len(frames)), frames.std(1)
