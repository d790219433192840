"""Spans through OpenTelemetry's SDK, which reads its own `OTEL_*` variables and exports on a thread of its own."""

import os
import time
from collections.abc import Mapping
from typing import Literal

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from omnitriton import __version__
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.lazy import lazy
from omnitriton.protocol.spans import Attribute, Span, TraceContext, Tracer

EXPORTERS = {
    "http/protobuf": lazy("opentelemetry.exporter.otlp.proto.http.trace_exporter:OTLPSpanExporter"),
    "grpc": lazy("opentelemetry.exporter.otlp.proto.grpc.trace_exporter:OTLPSpanExporter"),
}
PROPAGATOR = TraceContextTextMapPropagator()


class OtlpSpan(Span):
    def __init__(self, span: trace.Span) -> None:
        self._span = span
        self.sampled = span.is_recording()
        self.context = {}
        PROPAGATOR.inject(self.context, trace.set_span_in_context(span, Context()))

    def rename(self, name: str) -> None:
        self._span.update_name(name)

    def annotate(self, attributes: Mapping[str, Attribute]) -> None:
        self._span.set_attributes(attributes)

    def event(self, name: str, at: float | None = None) -> None:
        ago = 0.0 if at is None else time.monotonic() - at
        self._span.add_event(name, timestamp=time.time_ns() - int(ago * 1e9))

    def fail(self, cause: str) -> None:
        self._span.set_status(trace.StatusCode.ERROR, cause)

    def end(self) -> None:
        self._span.end()


class OtlpTracer(Tracer):
    """It leaves the process's global provider alone, which a program that embeds the gateway may have set."""

    enabled = True

    def __init__(self) -> None:
        protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        exporter = EXPORTERS.get(protocol or "http/protobuf")
        if not exporter:
            raise SetupError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}: use {' or '.join(EXPORTERS)}")
        ours = Resource.create({SERVICE_NAME: "omnitriton", SERVICE_VERSION: __version__})
        self._provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()))
        self._provider.add_span_processor(BatchSpanProcessor(exporter()))
        self._tracer = self._provider.get_tracer("omnitriton", __version__)

    def start(self, name: str, parent: TraceContext, kind: Literal["SERVER", "INTERNAL"]) -> Span:
        return OtlpSpan(self._tracer.start_span(name, PROPAGATOR.extract(parent, Context()), trace.SpanKind[kind]))

    def close(self) -> None:
        self._provider.shutdown()
