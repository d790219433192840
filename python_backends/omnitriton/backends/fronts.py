"""The public models. A front validates, admits, picks a chain, streams the chunks, and alone ends a request."""

import json
import logging
import queue
import time
import uuid
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

import triton_python_backend_utils as pb

from omnitriton.backends import edge, parsing
from omnitriton.backends.calls import StreamingCall, UnaryCall
from omnitriton.backends.link import Arrival, Link
from omnitriton.errors import RequestError
from omnitriton.messages import Abort, Audio, Body, Envelope, Failed, Open
from omnitriton.topology import SPEECH_CHAIN, TEXT_CHAIN, VOICE_CHAIN, Chain

logger = logging.getLogger(__name__)

WATCH_EVERY = 0.1  # seconds between looks at the stages' heartbeats, and at each of a few calls
LOOK_EVERY, SLOWEST_ROUND = 0.005, 0.5  # seconds: asking whether a call was cancelled is a blocking round trip


class Front:
    """Serves a streaming model or its unary twin, as config.pbtxt says.

    One thread owns the admitted calls' senders: `is_cancelled` racing the final `send` crashes the server. It
    does one blocking call at a time, and between them turns first to new requests and to streams that are still silent.
    """

    name: ClassVar[str]
    chains: ClassVar[tuple[Chain, ...]]

    def route(self, inputs: parsing.Inputs) -> tuple[Chain, Open]:
        raise NotImplementedError

    def initialize(self, args: dict[str, str]) -> None:
        edge.check_numpy()
        config = json.loads(args["model_config"])
        self._call_type = StreamingCall if pb.using_decoupled_model_transaction_policy(config) else UnaryCall
        self._outputs = tuple(output["name"] for output in config["output"])
        self._max_streams = int(edge.config_parameters(args)["max_streams"])
        self._calls: dict[str, StreamingCall] = {}
        self._silent: set[str] = set()  # streams that have had no audio yet
        self._backlog: deque[Arrival] = deque()  # of the others
        self._unchecked: list[str] = []  # in this round of looks for cancelled calls
        self._look_at = self._watch_at = 0.0
        self._tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        prefix = edge.name_prefix(args, self.name)
        self._links = {chain: Link(prefix, chain, self._on_arrivals) for chain in self.chains}
        self._running = True
        self._replier = edge.spawn("reply", self._reply)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self.receive(request, parsing.Inputs(edge.input_values(request), request.parameters()))

    def receive(self, request: Any, inputs: parsing.Inputs) -> None:
        try:
            self._tasks.put(partial(self._admit, request.get_response_sender(), *self.route(inputs)))
        except RequestError as error:
            request.get_response_sender().send(edge.refusal(error), edge.FINAL)

    def finalize(self) -> None:
        self._running = False
        self._replier.join()
        for link in self._links.values():
            link.stop()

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
            self._look_at = now + self._look_for_cancelled()
        try:
            task = self._tasks.get(timeout=0 if self._backlog else self._look_at - now)
        except queue.Empty:
            if self._backlog:
                self._deliver(*self._backlog.popleft())
        else:
            task()

    def _admit(self, sender: Any, chain: Chain, opening: Open) -> str | None:
        if len(self._calls) >= self._max_streams:
            busy = f"the server is busy with {self._max_streams} streams (max_streams): try again shortly"
            sender.send(edge.error_response(busy, "UNAVAILABLE"), edge.FINAL)
            return None
        stream = uuid.uuid4().hex  # never the client's request id, which need not be unique
        self._calls[stream] = self._call_type(sender, chain, self._outputs)
        self._silent.add(stream)
        self._links[chain].open(stream, opening)
        return stream

    def _sort(self, arrivals: list[Arrival]) -> None:
        for stream, stage, body in arrivals:
            if stream in self._silent:
                self._deliver(stream, stage, body)
            else:
                self._backlog.append((stream, stage, body))

    def _deliver(self, stream: str, stage: str, body: Body) -> None:
        if not (call := self._calls.get(stream)):
            return
        if isinstance(body, Failed):
            code = "INVALID_ARG" if body.callers_fault else "INTERNAL"
            return self._end(stream, edge.error_response(body.message, code))
        if isinstance(body, Audio):
            self._silent.discard(stream)
        call.add(stage, body)
        if call.complete:
            self._end(stream, call.last_response())

    def _watch(self) -> None:
        for link in self._links.values():
            link.check_heartbeats()

    def _look_for_cancelled(self) -> float:
        """Looks at the next call. Returns the seconds until the one after it is due."""
        self._unchecked = self._unchecked or list(self._calls)
        if self._unchecked and (call := self._calls.get(stream := self._unchecked.pop())):
            if call.sender.is_cancelled():
                self._end(stream, edge.error_response("the request was cancelled", "CANCELLED"))
                return 0  # calls are often cancelled together
        elif self._unchecked:
            return 0
        calls = max(len(self._calls), 1)
        return min(max(calls * LOOK_EVERY, WATCH_EVERY), SLOWEST_ROUND) / calls

    def _end(self, stream: str, response: Any) -> None:
        call = self._calls.pop(stream)
        self._silent.discard(stream)
        link = self._links[call.chain]
        if call.complete:
            link.forget(stream)
        else:
            link.send(stream, Abort())  # it forgets the stream when this comes back, having carried it through
        call.sender.send(response, edge.FINAL)


class ChatFront(Front):
    name, chains = "chat", (VOICE_CHAIN, TEXT_CHAIN)

    def route(self, inputs: parsing.Inputs) -> tuple[Chain, Open]:
        chat = parsing.chat(inputs)
        return VOICE_CHAIN if "audio" in (chat.parameters.modalities or ["audio"]) else TEXT_CHAIN, chat


class SpeakingFront(Front):
    """Its first request finds out whether this family's speech has to pass the thinker."""

    chains = (SPEECH_CHAIN, VOICE_CHAIN)

    def initialize(self, args: dict[str, str]) -> None:
        self._talker, self._chain = edge.name_prefix(args, self.name) + SPEECH_CHAIN.name, SPEECH_CHAIN
        self._knows_chain = False
        super().initialize(args)

    def find_chain(self) -> Chain:
        if not self._knows_chain:
            with suppress(edge.BrokenChain):  # the request itself will say what is broken
                talker, *_ = edge.trip(self._talker, Envelope(self.name, reports=[])).reports or []
                self._chain = VOICE_CHAIN if talker.capabilities.thinker_reads else SPEECH_CHAIN
                self._knows_chain = True
        return self._chain


class SpeechFront(SpeakingFront):
    name = "speech"

    def route(self, inputs: parsing.Inputs) -> tuple[Chain, Open]:
        return self.find_chain(), parsing.speech(inputs)


class TranscribeFront(Front):
    name, chains = "transcribe", (TEXT_CHAIN,)

    def route(self, inputs: parsing.Inputs) -> tuple[Chain, Open]:
        return TEXT_CHAIN, parsing.transcription(inputs)
