"""What the gateway sees of its requests, in Prometheus form."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from omnitriton.protocol.timing import RTF_BUCKETS, SECONDS_BUCKETS, Timing


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ours: dict = {"namespace": "omnitriton_gateway", "registry": self.registry}
        self.responses = Counter("responses", "HTTP responses; 499 is a hang-up", ["route", "status"], **ours)
        self.open = Gauge("open_streams", "Streams open on a Triton server", ["server"], **ours)
        self.up = Gauge("server_up", "Whether a Triton server is healthy", ["server"], **ours)
        ours["labelnames"] = ["front"]
        self._first_text = Histogram("first_text_seconds", "Time to first text", buckets=SECONDS_BUCKETS, **ours)
        self._first_audio = Histogram("first_audio_seconds", "Time to first audio", buckets=SECONDS_BUCKETS, **ours)
        self._rtf = Histogram("real_time_factor", "Seconds taken for a second of audio", buckets=RTF_BUCKETS, **ours)
        self._audio = Counter("audio_seconds", "Audio made", **ours)
        self._gaps = Counter("playback_gaps", "Streams in which a player would have run dry", **ours)
        ours["labelnames"] = ["front", "reason"]
        self._finished = Counter("finished", "Streams that ended, by reason", **ours)

    def forget(self, server: str) -> None:
        for gauge in (self.open, self.up):
            gauge.labels(server)  # older releases cannot remove what was never set
            gauge.remove(server)

    def record(self, front: str, timing: Timing, reason: str) -> None:
        """Once for each stream, at its end, so that a chunk costs nothing here."""
        self._finished.labels(front, reason).inc()
        if timing.first_text is not None:
            self._first_text.labels(front).observe(timing.first_text)
        if timing.first_audio is not None:
            self._first_audio.labels(front).observe(timing.first_audio)
            self._rtf.labels(front).observe(timing.seconds / timing.audio)
            self._audio.labels(front).inc(timing.audio)
            self._gaps.labels(front).inc(timing.gap)
