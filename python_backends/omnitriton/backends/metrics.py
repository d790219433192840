"""The `metrics` model, which puts everyone's figures on Triton's metrics port.

Each change to a metric is a blocking round trip, so all of them are made in this process, where no stream waits. It
works only when a front calls it, and a front calls only while it is in use: a BLS call that starts while its model is
being unloaded crashes Triton.
"""

import os
import socket
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import triton_python_backend_utils as pb

from omnitriton.backends.transport import triton_utils
from omnitriton.protocol.messages import Outcome
from omnitriton.protocol.timing import RTF_BUCKETS, SECONDS_BUCKETS

# These three are names, since the backend lacks MetricFamily at import time.
COUNTER = "COUNTER"
GAUGE = "GAUGE"
HISTOGRAM = "HISTOGRAM"
OF_REQUESTS = {
    "first_text_seconds": (HISTOGRAM, "From a request's arrival to its first text"),
    "first_audio_seconds": (HISTOGRAM, "From a request's arrival to its first audio"),
    "real_time_factor": (HISTOGRAM, "A finished request's time over its audio's length"),
    "audio_seconds_total": (COUNTER, "Audio sent"),
    "playback_gaps_total": (COUNTER, "Requests whose player, starting on the first chunk, would have run dry"),
    "finished_total": (COUNTER, "Requests, by how they ended"),
}
OF_STAGES = {  # by the key in a stage's report
    "streams": ("open_streams", GAUGE, "Streams in the stage"),
    "running": ("running_streams", GAUGE, "Streams that the stage is working on"),
    "waiting": ("waiting_streams", GAUGE, "Streams that wait for a place in the stage"),
    "cache_tokens": ("cache_tokens", GAUGE, "Positions that the KV cache holds"),
    "cache_tokens_used": ("cache_tokens_used", GAUGE, "Positions that streams are using"),
    "preemptions": ("preemptions_total", COUNTER, "Streams that gave up their cache for a while"),
    "runaways": ("runaways_total", COUNTER, "Passages that were cut because the talker missed its stop"),
    "steps": ("steps_total", COUNTER, "Steps"),
    "step_seconds": ("step_seconds_total", COUNTER, "Time in steps"),
}
decode_outcomes = msgspec.msgpack.Decoder(list[Outcome]).decode


class MetricsModel:
    """Owns the Triton metrics, and each stage's last reported counters. Triton's request thread runs it."""

    def initialize(self, args: dict[str, str]) -> None:
        self._settings = triton_utils.configuration(args)[0]
        self._prefix = triton_utils.name_prefix(args, "metrics")
        self._families: dict[str, Any] = {}
        self._metrics: dict[tuple[str, ...], Any] = {}
        self._reported: dict[tuple[str, str], float] = {}
        self._lock_socket = socket.socket(socket.AF_UNIX)

    def execute(self, requests: list[Any]) -> list[Any]:
        for request in requests:
            with suppress(msgspec.DecodeError, UnicodeDecodeError, OSError, triton_utils.BrokenChain):
                self._acquire_lock()
                for outcome in decode_outcomes(pb.get_input_tensor_by_name(request, "in").as_numpy().data):
                    self._count(outcome)
                self._poll_stages()
        settled = not any(count for (_, key), count in self._reported.items() if key == "streams")
        return [pb.InferenceResponse([pb.Tensor("settled", np.array([settled]))]) for _ in requests]

    def finalize(self) -> None:
        self._metrics.clear()  # before their families
        self._families.clear()
        self._lock_socket.close()

    def _acquire_lock(self) -> None:
        """In a reload, the old instance deletes its metrics after the new one has started. Sharing one would crash
        the server, so the lock is a name that only one socket can have.
        """
        if not self._lock_socket.getsockname():
            self._lock_socket.bind(f"\0omnitriton {os.getppid()} {self._prefix}"[:100])

    def _count(self, outcome: Outcome) -> None:
        timing = outcome.timing
        whole = outcome.reason in ("stop", "length", "tool_calls")
        self._record("finished_total", 1, model=outcome.front, reason=outcome.reason)
        figures = {"first_text_seconds": timing.first_text, "first_audio_seconds": timing.first_audio}
        if timing.audio > 0:
            figures |= {"audio_seconds_total": timing.audio, "playback_gaps_total": timing.gap}
            figures["real_time_factor"] = timing.seconds / timing.audio if whole else None
        for name, value in figures.items():
            if value is not None:
                self._record(name, float(value), model=outcome.front)

    def _record(self, name: str, value: float, **labels: str) -> None:
        kind, description = OF_REQUESTS[name]
        metric = self._metric(name, kind, description, labels)
        (metric.observe if kind == HISTOGRAM else metric.increment)(value)

    def _poll_stages(self) -> None:
        by_setting = triton_utils.collect_reports(self._prefix, self._settings)
        for report in (each for reports in by_setting.values() for each in reports):
            for key, value in {"streams": report.streams, **report.counters}.items():
                before = self._reported.get((report.stage, key))
                if key in OF_STAGES and value != before:
                    name, kind, description = OF_STAGES[key]
                    metric = self._metric(name, kind, description, {"model": self._prefix + report.stage})
                    if kind == GAUGE:
                        metric.set(value)
                    else:  # a stage that was reloaded counts from zero
                        metric.increment(value - before if before and before < value else value)
                    self._reported[report.stage, key] = value

    def _metric(self, name: str, kind: str, description: str, labels: dict[str, str]) -> Any:
        if name not in self._families:
            self._families[name] = pb.MetricFamily(f"omnitriton_{name}", description, getattr(pb.MetricFamily, kind))
        key = (name, *labels.values())
        if key not in self._metrics:
            buckets = RTF_BUCKETS if name == "real_time_factor" else SECONDS_BUCKETS
            self._metrics[key] = self._families[name].Metric(
                labels=labels, buckets=list(buckets) if kind == HISTOGRAM else None
            )
        return self._metrics[key]
