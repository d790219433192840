"""The `metrics` model, which puts everyone's figures on Triton's metrics port, and the fronts' way to it.

Each change to a metric is a blocking round trip, so all of them are made in this process, where no stream waits. It
works only when a front calls it, and a front calls only while it is in use: a BLS call that starts while its model is
being unloaded crashes Triton.
"""

import os
import socket
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import triton_python_backend_utils as pb

from omnitriton.backends import edge
from omnitriton.messages import Outcome
from omnitriton.timing import RTF_BUCKETS, SECONDS_BUCKETS, Timing

EVERY = 1.0  # seconds
COUNTER, GAUGE, HISTOGRAM = "COUNTER", "GAUGE", "HISTOGRAM"  # the backend lacks MetricFamily at import time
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


class Tally:
    """A front's outcomes, sent once a second. They are dropped if the repository has no `metrics` model."""

    def __init__(self, prefix: str, front: str, busy: Callable[[], bool]) -> None:
        self._model, self._front, self._busy = f"{prefix}metrics", front, busy
        self._outcomes: deque[Outcome] = deque()
        self._stopped = threading.Event()
        self._thread = edge.spawn("tally", self._run)

    def add(self, reason: str, timing: Timing) -> None:
        self._outcomes.append(Outcome(self._front, reason, timing))

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(EVERY)

    def _run(self) -> None:
        settled = True
        while not self._stopped.wait(EVERY):
            outcomes = [self._outcomes.popleft() for _ in range(len(self._outcomes))]
            if outcomes or self._busy() or not settled:
                settled = True
                with suppress(edge.BrokenChain):
                    response = edge.call(self._model, outcomes, ["settled"])
                    settled = bool(pb.get_output_tensor_by_name(response, "settled").as_numpy()[0])


class MetricsModel:
    def initialize(self, args: dict[str, str]) -> None:
        self._settings, self._prefix = edge.configuration(args)[0], edge.name_prefix(args, "metrics")
        self._families: dict[str, Any] = {}
        self._metrics: dict[tuple[str, ...], Any] = {}
        self._reported: dict[tuple[str, str], float] = {}
        self._turn = socket.socket(socket.AF_UNIX)

    def execute(self, requests: list[Any]) -> list[Any]:
        for request in requests:
            with suppress(msgspec.DecodeError, UnicodeDecodeError, OSError, edge.BrokenChain):
                self._take_turn()
                for outcome in decode_outcomes(pb.get_input_tensor_by_name(request, "in").as_numpy().data):
                    self._count(outcome)
                self._survey()
        settled = not any(count for (_, key), count in self._reported.items() if key == "streams")
        return [pb.InferenceResponse([pb.Tensor("settled", np.array([settled]))]) for _ in requests]

    def finalize(self) -> None:
        self._metrics.clear()  # before their families
        self._families.clear()
        self._turn.close()

    def _take_turn(self) -> None:
        """In a reload, the old instance deletes its metrics after the new one has started. Sharing one would crash
        the server, so they take turns at a name that only one socket can have.
        """
        if not self._turn.getsockname():
            self._turn.bind(f"\0omnitriton {os.getppid()} {self._prefix}"[:100])

    def _count(self, outcome: Outcome) -> None:
        timing, whole = outcome.timing, outcome.reason in ("stop", "length", "tool_calls")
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

    def _survey(self) -> None:
        for report in (each for reports in edge.survey(self._prefix, self._settings).values() for each in reports):
            for key, value in {"streams": report.streams, **report.counters}.items():
                if key in OF_STAGES and value != (before := self._reported.get((report.stage, key))):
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
        if (key := (name, *labels.values())) not in self._metrics:
            buckets = RTF_BUCKETS if name == "real_time_factor" else SECONDS_BUCKETS
            self._metrics[key] = self._families[name].Metric(
                labels=labels, buckets=list(buckets) if kind == HISTOGRAM else None
            )
        return self._metrics[key]
