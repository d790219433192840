"""A model of the listener's player, from which stages decide whom to serve first and how much at a time."""

import time

from omnitriton.protocol.topology import FRAME_SECONDS

LARGEST_CHUNK = 24  # frames
HOLD = 0.35  # of the listener's lead, for which a talker may keep frames back; the rest is for delays
STALL = 0.65  # seconds that a talker with no text should expect to go without
PACED_FIRST_CHUNK = 3  # frames that are enough when the thinker minds the listener's lead
HANDICAP = 2.0  # seconds of lead that others may build up before a background stream is served
BUSIEST = 0.6  # of a frame's length: the longest that a talker's steps may take for it to admit more streams


def first_chunk(streams: int, paced: bool) -> int:
    """Its frames, while text is still coming. A busy thinker may be slow with it, so the listener needs more."""
    return min(1 + (streams + 6) // 8, PACED_FIRST_CHUNK if paced else 4)


class Pace:
    """How long a talker's steps take lately, with whatever else shares its GPU."""

    def __init__(self, frame_seconds: float = FRAME_SECONDS) -> None:
        self._frame_seconds = frame_seconds
        self._seconds = 0.0

    def add(self, seconds: float) -> None:
        self._seconds += (seconds - self._seconds) / 4

    @property
    def crowded(self) -> bool:
        return self._seconds > BUSIEST * self._frame_seconds


class Playback:
    """One stream's player, on the engine thread. It starts with the first chunk, and never pauses."""

    def __init__(self, speed: float = 1.0, background: bool = False) -> None:
        self._handicap = HANDICAP * background
        self._speed = speed
        self._runs_dry: float | None = None
        self._added = 0.0
        self._asked = 0.0
        self._seconds = 0.0  # in all

    @property
    def started(self) -> bool:
        return self._runs_dry is not None

    @property
    def lead(self) -> float:
        """Seconds of audio that have been sent but not yet played."""
        return 0.0 if self._runs_dry is None else self._runs_dry - time.monotonic()

    @property
    def rank(self) -> tuple[float, float]:
        """The least is served first. Of those that have nothing to play, that is the one that has had least, since in
        an overload the late ones would otherwise keep a new stream waiting until they end.
        """
        return max(self.lead, 0.0) + self._handicap, self._seconds

    def add(self, seconds: float) -> None:
        """Of speech at its natural speed."""
        self._seconds += seconds
        self._added = time.monotonic()
        self._runs_dry = max(self._runs_dry or 0.0, self._added) + seconds / self._speed

    def add_frames(self, frames: float) -> None:
        self.add(frames * FRAME_SECONDS)

    def wants(self, frames: int, first: int, stalled: bool) -> bool:
        """Asked after each frame: whether a talker should send the `frames` that it holds.

        The first chunk goes at `first` frames. Later ones are held as long as is safe, since large ones cost less.
        """
        now = time.monotonic()
        next_frame = now + (now - self._asked)
        self._asked = now
        if self._runs_dry is None:
            return frames >= first
        due = self._added + HOLD * (self._runs_dry - self._added)
        return frames >= LARGEST_CHUNK or next_frame >= due or (stalled and self.lead < STALL)
