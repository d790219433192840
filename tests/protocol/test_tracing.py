"""OpenTelemetry's variables decide whether spans are made, and where they go."""

import subprocess
import sys

import pytest

from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.spans import trace_context
from omnitriton.protocol.tracing import open_tracer
from tests.support import collector as collectors
from tests.support.collector import Parent


def tracer_for(monkeypatch, collector, **more):
    for name, value in (collector.environment | more).items():
        monkeypatch.setenv(name, value)
    return open_tracer()


@pytest.mark.parametrize("listen", [collectors.over_http, collectors.over_grpc])
@pytest.mark.parametrize(("named", "service"), [({}, "omnitriton"), ({"OTEL_SERVICE_NAME": "voice"}, "voice")])
def test_closing_sends_the_spans_that_wait(monkeypatch, listen, named, service):
    parent = Parent()
    with listen() as collector:
        tracer = tracer_for(monkeypatch, collector, OTEL_BSP_SCHEDULE_DELAY="600000", **named)
        tracer.start("speech", parent.headers | {"tracestate": "vendor=7"}, "SERVER").end()
        tracer.close()
    [span] = collector.of(parent)
    assert (span.parent_span_id, span.trace_state) == (parent.span_id, "vendor=7")
    assert collector.resources[0]["service.name"] == service


def test_the_callers_choice_beats_the_sampler_and_a_malformed_parent_is_none(monkeypatch):
    with collectors.over_http() as collector:
        tracer = tracer_for(monkeypatch, collector, OTEL_TRACES_SAMPLER="parentbased_always_off")
        parents = [Parent().headers, Parent(sampled=False).headers, {"traceparent": "00-zz-\n-01"}, {}]
        assert [tracer.start("chat", each, "SERVER").sampled for each in parents] == [True, False, False, False]
        tracer.close()


def test_only_short_text_is_taken_for_a_context():
    assert trace_context({"traceparent": 7, "tracestate": "a" * 513, "baggage": "b"}) == {}


def test_an_unknown_protocol_is_named(monkeypatch):
    with collectors.over_http() as collector, pytest.raises(SetupError, match="'http/json': use http/protobuf or grpc"):
        tracer_for(monkeypatch, collector, OTEL_EXPORTER_OTLP_PROTOCOL="http/json")


@pytest.mark.parametrize("given", [{}, {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://[::1]", "OTEL_TRACES_EXPORTER": "none"}])
def test_without_a_collector_nothing_of_opentelemetry_is_loaded(given):
    program = (
        "import sys, omnitriton.protocol.tracing as t; print(t.open_tracer().enabled, 'opentelemetry' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], env=given, text=True) == "False False\n"
