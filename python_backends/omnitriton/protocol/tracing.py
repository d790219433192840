"""Tracing is on where OpenTelemetry's own variables name a collector. Otherwise its packages are never imported."""

import os

from omnitriton.protocol.lazy import lazy
from omnitriton.protocol.spans import NO_TRACER, Tracer

ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")

OtlpTracer = lazy("omnitriton.protocol.otlp:OtlpTracer")


def tracing_enabled() -> bool:
    return any(map(os.environ.get, ENDPOINT_VARIABLES)) and os.environ.get("OTEL_TRACES_EXPORTER") != "none"


def open_tracer() -> Tracer:
    return OtlpTracer() if tracing_enabled() else NO_TRACER
