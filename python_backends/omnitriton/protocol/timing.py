"""What a listener would notice of one request: the benchmark, the fronts and the gateway all measure this."""

from dataclasses import dataclass

SECONDS_BUCKETS = (0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
RTF_BUCKETS = (0.025, 0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1, 1.5, 2, 5)


@dataclass
class Timing:
    """One request. `start` is on the monotonic clock, which processes share; the other times count from it."""

    start: float
    seconds: float = 0.0
    first_text: float | None = None
    first_audio: float | None = None
    half_second: float | None = None  # when the client first held 0.5 s of audio
    audio: float = 0.0
    gap: bool = False  # a player that started on the first chunk ran dry
    tokens: tuple[int, int] = (0, 0)
    error: str | None = None

    @property
    def runs_dry(self) -> float:
        """When the listener will have played all that came so far. Before the first audio, that is long past."""
        return 0.0 if self.first_audio is None else self.start + self.first_audio + self.audio

    def notice(self, clock: float, text: bool, audio: float) -> None:
        """A chunk has come, with text or with this many seconds of audio."""
        self.seconds = clock - self.start
        if text and self.first_text is None:
            self.first_text = self.seconds
        if audio:
            self.hear(self.seconds, audio)

    def hear(self, now: float, seconds: float) -> None:
        if self.first_audio is None:
            self.first_audio = now
        self.gap |= now - self.first_audio > self.audio
        self.audio += seconds
        if self.half_second is None and self.audio >= 0.5:
            self.half_second = now
