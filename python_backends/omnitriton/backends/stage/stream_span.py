"""A traced stream's time in one stage, from its opening message to its end."""

from omnitriton.protocol.messages import Body, Done, Failed
from omnitriton.protocol.spans import TraceContext, Tracer


class StreamSpan:
    """Its port calls `notice` under its lock, and the engine thread calls `end` once the port is closed."""

    def __init__(self, tracer: Tracer, stage: str, parent: TraceContext) -> None:
        self.parent = parent  # the front's span, for the next stage too: stages overlap, so none is inside another
        self._span = tracer.start(stage, parent, "INTERNAL")
        self._sent: set[type[Body]] = set()
        self._ended = False

    def notice(self, body: Body) -> None:
        """The stream is sending this."""
        if isinstance(body, Done):
            if body.usage:
                names = ("gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens")
                self._span.annotate(dict(zip(names, body.usage, strict=True)))
            self.end(body.reason)
        elif isinstance(body, Failed) and body.callers_fault:  # its message may quote the caller
            self.end("refused")
        elif isinstance(body, Failed):
            self._span.fail(body.message)
            self.end("error")
        elif type(body) not in self._sent:
            self._sent.add(type(body))
            self._span.event(f"first {type(body).__name__}")

    def end(self, reason: str) -> None:
        if not self._ended:
            self._ended = True
            self._span.annotate({"omnitriton.reason": reason})
            self._span.end()
