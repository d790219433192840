"""A model of the listener's player, from which stages decide whom to serve first and how much at a time."""

import time

from omnitriton.topology import FRAME_SECONDS

TRANSIT = 0.15  # seconds allowed for a chunk to be decoded and delivered
LARGEST_CHUNK = 24  # frames


class Playback:
    """The player starts with the first chunk, and never pauses."""

    def __init__(self, speed: float = 1.0) -> None:
        self._speed = speed
        self._runs_dry: float | None = None

    @property
    def started(self) -> bool:
        return self._runs_dry is not None

    @property
    def lead(self) -> float:
        """Seconds of audio that have been sent but not yet played."""
        return 0.0 if self._runs_dry is None else self._runs_dry - time.monotonic()

    def add(self, seconds: float) -> None:
        """Of speech at its natural speed."""
        self._runs_dry = max(self._runs_dry or 0.0, time.monotonic()) + seconds / self._speed

    def add_frames(self, frames: int) -> None:
        self.add(frames * FRAME_SECONDS)

    def wants(self, frames: int, streams: int, stalled: bool) -> bool:
        """Whether a talker should send the frames it holds. Chunks grow with the lead, since large ones cost less.

        On a busy server the next frames may be slow to come, so the first chunk is longer. A talker that is
        `stalled` for text cannot tell when it will be asked again.
        """
        if not self.started:
            return frames >= min(1 + streams // 8, 4)
        spare = self.lead - TRANSIT
        return frames >= LARGEST_CHUNK or 2 * frames * FRAME_SECONDS / self._speed >= spare or (stalled and spare < 0.5)
