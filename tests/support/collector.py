"""Takes spans as an OpenTelemetry collector does, by OTLP over HTTP or gRPC."""

import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc

from tests.support.servers import wait_for


class Parent:
    """A caller's span."""

    def __init__(self, sampled=True):
        self.trace_id = secrets.token_bytes(16)
        self.span_id = secrets.token_bytes(8)
        self.headers = {"traceparent": f"00-{self.trace_id.hex()}-{self.span_id.hex()}-0{sampled:d}"}


class Collector:
    def __init__(self):
        self.spans = []
        self.resources = []
        self.environment = {"OTEL_BSP_SCHEDULE_DELAY": "100"}

    def Export(self, request, context=None):
        for each in request.resource_spans:
            self.resources.append(attributes(each.resource))
            self.spans += [span for scope in each.scope_spans for span in scope.spans]
        return otlp.ExportTraceServiceResponse()

    def of(self, parent):
        return [span for span in self.spans if span.trace_id == parent.trace_id]

    def trace(self, parent, *names):
        """The spans under `parent` by their names, once they are exactly these."""

        def found():
            return sorted(span.name for span in self.of(parent))

        wait_for(lambda: found() == sorted(names), found, 20)
        return {span.name: span for span in self.of(parent)}


def attributes(holder):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in holder.attributes}


@contextmanager
def over_http():
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            collector.Export(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        collector.environment["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        try:
            yield collector
        finally:
            server.shutdown()


@contextmanager
def over_grpc():
    collector = Collector()
    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.environment["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    collector.environment["OTEL_EXPORTER_OTLP_PROTOCOL"] = "grpc"
    server.start()
    try:
        yield collector
    finally:
        server.stop(0)
