"""A public model that streams: it admits, picks a replica, streams the chunks, and alone ends a request."""

import json
import logging
import re
import secrets
import time
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import triton_python_backend_utils as pb

from omnitriton.backends.fronts import parsing
from omnitriton.backends.fronts.backlog import Backlog
from omnitriton.backends.fronts.calls import StreamingCall, UnaryCall
from omnitriton.backends.fronts.metrics_client import MetricsClient
from omnitriton.backends.fronts.sent_files import RequestFiles
from omnitriton.backends.transport import triton_utils
from omnitriton.backends.transport.chain_client import Arrival, ChainClient
from omnitriton.backends.transport.mailbox import Mailbox
from omnitriton.protocol.draining import DrainWatcher
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import (
    Abort,
    Audio,
    Body,
    Datagram,
    Failed,
    Missing,
    Open,
    Progress,
    Text,
    Upload,
    asked_rate,
)
from omnitriton.protocol.shared_memory import allow_many_files
from omnitriton.protocol.spans import NO_SPAN, Span
from omnitriton.protocol.timing import Timing
from omnitriton.protocol.topology import Chain, replica_name
from omnitriton.protocol.tracing import open_tracer

logger = logging.getLogger(__name__)

WATCH_EVERY = 0.1  # seconds between checks of the stages' heartbeats, and of each of a few calls
IDLE_WAIT = 0.5  # the same while there is no call
CANCEL_POLL_EVERY = 0.005  # seconds: asking whether a call was cancelled is a blocking round trip
SLOWEST_ROUND = 0.5  # seconds in which every call is asked
CANCEL_POLL_SHARE = 0.1  # the share of a busy thread's time that may go to that
UNSAFE = re.compile(r"[^\w.:-]", re.ASCII)


class Refused(Exception):
    """Triton counts a request as failed only if `execute` raises. Its client has had the reason by then."""


class Caller(NamedTuple):
    """A request that has not been admitted yet."""

    sender: Any
    stream: str  # its name in every stage and log: the client's request id, which need not be unique, and our own
    timing: Timing
    span: Span = NO_SPAN
    background: bool = False

    @classmethod
    def of(cls, request: Any) -> "Caller":
        stream = f"{UNSAFE.sub('_', request.request_id()[:128])}#{secrets.token_hex(8)}"
        return cls(request.get_response_sender(), stream, Timing(time.monotonic()))

    def end_span(self, reason: str) -> None:
        timing = self.timing
        for name, seconds in (("first text", timing.first_text), ("first audio", timing.first_audio)):
            if seconds is not None:
                self.span.event(name, timing.start + seconds)
        self.span.annotate({"omnitriton.request_id": self.stream, "omnitriton.reason": reason})
        if timing.audio:
            self.span.annotate({"omnitriton.audio_seconds": timing.audio, "omnitriton.playback_gap": timing.gap})
        self.span.end()


class Route(NamedTuple):
    chain: Chain
    opening: Open
    files: RequestFiles | None = None
    unwanted: tuple[str, ...] = ()  # outputs that the stages make anyway


class Front:
    """Serves a streaming model or its unary twin, as config.pbtxt says. Triton's request thread parses requests.

    The reply thread owns the admitted calls and their senders: `is_cancelled` racing the final `send` crashes the
    server. It does one blocking call at a time, and between them takes new requests first, and then the most pressing
    output.
    """

    name: ClassVar[str]
    chains: ClassVar[tuple[Chain, ...]]

    def route(self, inputs: parsing.Inputs) -> Route:
        raise NotImplementedError

    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        self._prefix = triton_utils.name_prefix(args, self.name)
        self._settings = triton_utils.configuration(args)[0]
        self._model = args["model_name"]
        self._call_type = StreamingCall if pb.using_decoupled_model_transaction_policy(config) else UnaryCall
        self._outputs = tuple(output["name"] for output in config["output"])
        self._drain = DrainWatcher(Path(args["model_repository"]).parent, self._prefix)
        allow_many_files()
        self._calls: dict[str, StreamingCall] = {}
        self._waiting: set[str] = set()  # streams that have had no output yet
        self._backlog = Backlog()
        self._unchecked: list[str] = []  # in this round of polling for cancelled calls
        self._poll_at = 0.0
        self._watch_at = 0.0
        self._mailbox = Mailbox(self._on_datagram)
        self._chain_clients = {
            chain: [
                ChainClient(self._prefix + replica_name(chain.name, index), chain, self._mailbox, self._on_arrivals)
                for index in range(self._settings.replicas(chain.stages[0]))
            ]
            for chain in self.chains
        }
        self._metrics = MetricsClient(self._prefix, self._model, lambda: bool(self._calls))
        self._tracer = open_tracer()
        self._running = True
        self._replier = triton_utils.spawn("reply", self._reply)

    def execute(self, requests: list[Any]) -> None:
        taken = []
        for request in requests:
            caller = Caller.of(request)
            inputs = parsing.Inputs(triton_utils.input_values(request), self._settings, request.parameters())
            taken.append(self.receive(request, caller, inputs))
        # For a unary model, Triton would free an answered request's response factory a second time.
        if self._call_type is StreamingCall and not any(taken):
            raise Refused("the request was refused")

    def receive(self, request: Any, caller: Caller, inputs: parsing.Inputs) -> bool:
        """False if it has been refused already."""
        caller = self._described(caller, inputs)
        try:
            inputs.check_size()
            route = self.route(inputs)
        except RequestError as error:
            self._answer(caller, "refused", triton_utils.refusal(error))
            return False
        if self._refuse_if_busy(caller):
            return False
        self._mailbox.put(partial(self._admit, caller, route))
        return True

    def finalize(self) -> None:
        self._running = False
        self._replier.join()
        self._metrics.stop()
        self._drain.stop()
        for chain_client in self._every_chain_client():
            chain_client.stop()
        self._tracer.close()

    def _described(self, caller: Caller, inputs: parsing.Inputs) -> Caller:
        """With what its request's parameters say of it."""
        caller = caller._replace(background=inputs.is_background())
        if not self._tracer.enabled:
            return caller
        return caller._replace(span=self._tracer.start(self._model, inputs.trace_context(), "SERVER"))

    def _every_chain_client(self) -> list[ChainClient]:
        return [chain_client for chain_clients in self._chain_clients.values() for chain_client in chain_clients]

    def _on_arrivals(self, arrivals: list[Arrival]) -> None:
        self._mailbox.put(partial(self._enqueue, arrivals))

    def _on_datagram(self, datagram: Datagram) -> None:
        for chain_client in self._every_chain_client():
            self._enqueue(chain_client.arrivals_in(datagram))

    def _reply(self) -> None:
        while self._running or self._calls or self._mailbox.has_tasks:
            try:
                self._step()
            except Exception:  # every other request depends on this thread
                logger.exception("the %s front could not handle a message", self.name)

    def _step(self) -> None:
        now = time.monotonic()
        if now >= self._watch_at:
            self._watch_at = now + WATCH_EVERY
            self._watch()
        if now >= self._poll_at:
            pause = self._poll_cancelled()
            if pause:
                pause = max(pause, min((time.monotonic() - now) / CANCEL_POLL_SHARE, CANCEL_POLL_EVERY))
            self._poll_at = now + pause
        patience = self._poll_at - now if self._calls else IDLE_WAIT
        if task := self._mailbox.take(0 if self._backlog else patience):
            task()
        elif self._backlog:
            stream, held = self._backlog.take()
            for stage, body in held:
                self._deliver(stream, stage, body)

    def _admit(self, caller: Caller, route: Route) -> None:
        if self._refuse_if_busy(caller):  # others may have been admitted since it was received
            return
        chain_client = min(self._chain_clients[route.chain], key=ChainClient.load)
        rate = asked_rate(route.opening)
        outputs = tuple(name for name in self._outputs if name not in route.unwanted)
        self._calls[caller.stream] = self._call_type(
            caller.sender, chain_client, outputs, caller.timing, caller.span, route.files, rate
        )
        self._waiting.add(caller.stream)
        trace = caller.span.context if caller.span.sampled else None
        chain_client.open(caller.stream, route.opening, trace, caller.background)

    def _refuse_if_busy(self, caller: Caller) -> bool:
        if busy := self._why_busy():
            self._answer(caller, "busy", triton_utils.error_response(f"the server is busy {busy}", "UNAVAILABLE"))
        return bool(busy)

    def _why_busy(self) -> str | None:
        if len(self._calls) >= self._settings.max_streams:
            return f"with {len(self._calls)} streams (max_streams): try again shortly"
        if len(self._waiting) >= (self._settings.max_waiting_streams or self._settings.max_streams):
            return f"with {len(self._waiting)} streams waiting (max_waiting_streams): try again shortly"
        return "finishing its open streams, and then stops" if self._drain.over else None

    def _enqueue(self, arrivals: list[Arrival]) -> None:
        for stream, stage, body in arrivals:
            if call := self._calls.get(stream):
                self._backlog.add(stream, stage, body, call.due)

    def _deliver(self, stream: str, stage: str, body: Body) -> None:
        if not (call := self._calls.get(stream)):
            return
        if isinstance(body, Failed):
            reason, code = ("refused", "INVALID_ARG") if body.callers_fault else ("error", "INTERNAL")
            if not body.callers_fault:
                call.span.fail(body.message)
            return self._end(stream, reason, triton_utils.error_response(body.message, code))
        if isinstance(body, Missing) and call.files:
            try:
                return call.chain_client.send(stream, Upload(body.digest, call.files.left_out(body.digest)))
            except RequestError as error:
                return self._end(stream, "refused", triton_utils.refusal(error))
        if isinstance(body, Text | Audio | Progress):
            self._waiting.discard(stream)
        call.add(stage, body)
        if call.complete:
            self._end(stream, call.reason, call.last_response())

    def _watch(self) -> None:
        if self._drain.over and not self._calls:
            self._drain.leave()
        for chain_client in self._every_chain_client():
            chain_client.check_heartbeats()

    def _poll_cancelled(self) -> float:
        """Polls the next call. Returns the seconds until the one after it is due."""
        self._unchecked = self._unchecked or list(self._calls)
        if self._unchecked:
            stream = self._unchecked.pop()
            call = self._calls.get(stream)
            if call and call.sender.is_cancelled():
                self._end(stream, "cancelled", triton_utils.error_response("the request was cancelled", "CANCELLED"))
                return 0  # calls are often cancelled together
            if not call and self._unchecked:
                return 0
        calls = max(len(self._calls), 1)
        return min(max(calls * CANCEL_POLL_EVERY, WATCH_EVERY), SLOWEST_ROUND) / calls

    def _end(self, stream: str, reason: str, response: Any) -> None:
        call = self._calls.pop(stream)
        self._waiting.discard(stream)
        if call.complete:
            call.chain_client.forget(stream)
        else:  # the client forgets the stream when the abort comes back through the chain
            call.chain_client.send(stream, Abort())
        self._answer(Caller(call.sender, stream, call.timing, call.span), reason, response)

    def _answer(self, caller: Caller, reason: str, response: Any) -> None:
        """Every request's last response leaves here."""
        caller.sender.send(response, triton_utils.FINAL)
        caller.timing.seconds = time.monotonic() - caller.timing.start
        self._metrics.add(reason, caller.timing)
        if caller.span.sampled:
            caller.end_span(reason)
        level = logging.WARNING if reason == "error" else logging.INFO
        logger.log(level, "request %s ended with %s after %.3f s", caller.stream, reason, caller.timing.seconds)
