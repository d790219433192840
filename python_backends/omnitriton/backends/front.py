"""A public model that streams: it admits, picks a replica, streams the chunks, and alone ends a request."""

import json
import logging
import queue
import re
import secrets
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import triton_python_backend_utils as pb

from omnitriton.backends import edge, parsing
from omnitriton.backends.backlog import Backlog
from omnitriton.backends.calls import StreamingCall, UnaryCall
from omnitriton.backends.link import Arrival, Link
from omnitriton.backends.metrics import Tally
from omnitriton.draining import Shift
from omnitriton.errors import RequestError
from omnitriton.messages import Abort, Audio, Body, Failed, Open, Progress, Text
from omnitriton.timing import Timing
from omnitriton.topology import Chain, replica_name

logger = logging.getLogger(__name__)

WATCH_EVERY = 0.1  # seconds between looks at the stages' heartbeats, and at each of a few calls
IDLE_WAIT = 0.5  # the same while there is no call
LOOK_EVERY, SLOWEST_ROUND = 0.005, 0.5  # seconds: asking whether a call was cancelled is a blocking round trip
LOOKING = 0.1  # the share of a busy thread's time that may go to that
UNSAFE = re.compile(r"[^\w.:-]", re.ASCII)


class Caller(NamedTuple):
    """A request that has not been admitted yet."""

    sender: Any
    stream: str  # its name in every stage and log: the client's request id, which need not be unique, and our own
    timing: Timing

    @classmethod
    def of(cls, request: Any) -> "Caller":
        stream = f"{UNSAFE.sub('_', request.request_id()[:128])}#{secrets.token_hex(8)}"
        return cls(request.get_response_sender(), stream, Timing(time.monotonic()))


class Front:
    """Serves a streaming model or its unary twin, as config.pbtxt says.

    One thread owns the admitted calls' senders: `is_cancelled` racing the final `send` crashes the server. It does
    one blocking call at a time, and between them turns first to new requests, and then to the most pressing output.
    """

    name: ClassVar[str]
    chains: ClassVar[tuple[Chain, ...]]

    def route(self, inputs: parsing.Inputs) -> tuple[Chain, Open]:
        raise NotImplementedError

    def initialize(self, args: dict[str, str]) -> None:
        config, self._prefix = json.loads(args["model_config"]), edge.name_prefix(args, self.name)
        self._settings, self._model = edge.configuration(args)[0], args["model_name"]
        self._call_type = StreamingCall if pb.using_decoupled_model_transaction_policy(config) else UnaryCall
        self._outputs = tuple(output["name"] for output in config["output"])
        self._shift = Shift(Path(args["model_repository"]).parent, self._prefix)
        self._calls: dict[str, StreamingCall] = {}
        self._waiting: set[str] = set()  # streams that have had no output yet
        self._backlog = Backlog()
        self._unchecked: list[str] = []  # in this round of looks for cancelled calls
        self._look_at = self._watch_at = 0.0
        self._tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._links = {
            chain: [
                Link(self._prefix + replica_name(chain.name, index), chain, self._on_arrivals)
                for index in range(self._settings.replicas(chain.stages[0]))
            ]
            for chain in self.chains
        }
        self._tally, self._running = Tally(self._prefix, self._model, lambda: bool(self._calls)), True
        self._replier = edge.spawn("reply", self._reply)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            caller = Caller.of(request)
            self.receive(
                request, caller, parsing.Inputs(edge.input_values(request), self._settings, request.parameters())
            )

    def receive(self, request: Any, caller: Caller, inputs: parsing.Inputs) -> None:
        try:
            inputs.check_size()
            self._tasks.put(partial(self._admit, caller, *self.route(inputs)))
        except RequestError as error:
            self._answer(caller, "refused", edge.refusal(error))

    def finalize(self) -> None:
        self._running = False
        self._replier.join()
        self._tally.stop()
        self._shift.stop()
        for link in self._every_link():
            link.stop()

    def _every_link(self) -> list[Link]:
        return [link for links in self._links.values() for link in links]

    def _on_arrivals(self, arrivals: list[Arrival]) -> None:
        self._tasks.put(partial(self._sort, arrivals))

    def _reply(self) -> None:
        while self._running or self._calls or not self._tasks.empty():
            try:
                self._turn()
            except Exception:  # every other request depends on this thread
                logger.exception("the %s front could not handle a message", self.name)

    def _turn(self) -> None:
        if (now := time.monotonic()) >= self._watch_at:
            self._watch_at = now + WATCH_EVERY
            self._watch()
        if now >= self._look_at:
            pause = self._look_for_cancelled()
            self._look_at = now + (pause and max(pause, min((time.monotonic() - now) / LOOKING, LOOK_EVERY)))
        if self._backlog and self._tasks.empty():
            stream, held = self._backlog.take()
            for stage, body in held:
                self._deliver(stream, stage, body)
            return
        try:
            task = self._tasks.get(timeout=self._look_at - now if self._calls else IDLE_WAIT)
        except queue.Empty:
            return
        task()

    def _admit(self, caller: Caller, chain: Chain, opening: Open) -> None:
        if busy := self._why_busy():
            return self._answer(caller, "busy", edge.error_response(f"the server is busy {busy}", "UNAVAILABLE"))
        link = min(self._links[chain], key=Link.load)
        self._calls[caller.stream] = self._call_type(caller.sender, link, self._outputs, caller.timing)
        self._waiting.add(caller.stream)
        link.open(caller.stream, opening)

    def _why_busy(self) -> str | None:
        if len(self._calls) >= self._settings.max_streams:
            return f"with {len(self._calls)} streams (max_streams): try again shortly"
        if len(self._waiting) >= (self._settings.max_waiting_streams or self._settings.max_streams):
            return f"with {len(self._waiting)} streams waiting (max_waiting_streams): try again shortly"
        return "finishing its open streams, and then stops" if self._shift.over else None

    def _sort(self, arrivals: list[Arrival]) -> None:
        for stream, stage, body in arrivals:
            if call := self._calls.get(stream):
                self._backlog.add(stream, stage, body, call.timing.runs_dry)

    def _deliver(self, stream: str, stage: str, body: Body) -> None:
        if not (call := self._calls.get(stream)):
            return
        if isinstance(body, Failed):
            reason, code = ("refused", "INVALID_ARG") if body.callers_fault else ("error", "INTERNAL")
            return self._end(stream, reason, edge.error_response(body.message, code))
        if isinstance(body, Text | Audio | Progress):
            self._waiting.discard(stream)
        call.add(stage, body)
        if call.complete:
            self._end(stream, call.reason, call.last_response())

    def _watch(self) -> None:
        if self._shift.over and not self._calls:
            self._shift.leave()
        for link in self._every_link():
            link.check_heartbeats()

    def _look_for_cancelled(self) -> float:
        """Looks at the next call. Returns the seconds until the one after it is due."""
        self._unchecked = self._unchecked or list(self._calls)
        if self._unchecked and (call := self._calls.get(stream := self._unchecked.pop())):
            if call.sender.is_cancelled():
                self._end(stream, "cancelled", edge.error_response("the request was cancelled", "CANCELLED"))
                return 0  # calls are often cancelled together
        elif self._unchecked:
            return 0
        calls = max(len(self._calls), 1)
        return min(max(calls * LOOK_EVERY, WATCH_EVERY), SLOWEST_ROUND) / calls

    def _end(self, stream: str, reason: str, response: Any) -> None:
        call = self._calls.pop(stream)
        self._waiting.discard(stream)
        if call.complete:
            call.link.forget(stream)
        else:
            call.link.send(stream, Abort())  # it forgets the stream when this comes back, having carried it through
        self._answer(Caller(call.sender, stream, call.timing), reason, response)

    def _answer(self, caller: Caller, reason: str, response: Any) -> None:
        """Every request's last response leaves here."""
        caller.sender.send(response, edge.FINAL)
        caller.timing.seconds = time.monotonic() - caller.timing.start
        self._tally.add(reason, caller.timing)
        level = logging.WARNING if reason == "error" else logging.INFO
        logger.log(level, "request %s ended with %s after %.3f s", caller.stream, reason, caller.timing.seconds)
