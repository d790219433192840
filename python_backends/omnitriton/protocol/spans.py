"""What the gateway, the fronts and the stages record of a request. These classes record nothing: they stand in while
tracing is off, and `protocol/otlp.py` has the real ones.
"""

from collections.abc import Mapping
from typing import Any, Literal

TRACE_HEADERS = ("traceparent", "tracestate")  # W3C Trace Context
LONGEST_HEADER = 512  # characters, which is as much of `tracestate` as has to be passed on

TraceContext = dict[str, str]  # those headers
Attribute = str | int | float


def trace_context(given: Mapping[str, Any]) -> TraceContext:
    """From a request's headers or parameters."""
    values = {name: given.get(name) for name in TRACE_HEADERS}
    return {name: value for name, value in values.items() if isinstance(value, str) and len(value) <= LONGEST_HEADER}


class Span:
    """Any thread may use it."""

    context: TraceContext | None = None  # for its children
    sampled = False

    def rename(self, name: str) -> None: ...

    def annotate(self, attributes: Mapping[str, Attribute]) -> None: ...

    def event(self, name: str, at: float | None = None) -> None:
        """`at` is on the monotonic clock. The default is now."""

    def fail(self, cause: str) -> None: ...

    def end(self) -> None: ...


NO_SPAN = Span()


class Tracer:
    enabled = False

    def start(self, name: str, parent: TraceContext, kind: Literal["SERVER", "INTERNAL"]) -> Span:
        """Without a valid `parent`, it starts a trace."""
        return NO_SPAN

    def close(self) -> None:
        """Sends the spans that still wait."""


NO_TRACER = Tracer()
