"""The public models. A front validates, admits, picks a chain, streams the chunks, and alone ends a request."""

import json
import logging
import queue
import time
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import triton_python_backend_utils as pb

from omnitriton.backends import edge, parsing
from omnitriton.backends.calls import StreamingCall, UnaryCall
from omnitriton.backends.link import Arrival, Link
from omnitriton.errors import RequestError
from omnitriton.messages import Abort, Failed, Open
from omnitriton.topology import SPEECH_CHAIN, TEXT_CHAIN, VOICE_CHAIN, Chain

logger = logging.getLogger(__name__)

WATCH_EVERY = 0.1  # seconds between looks for cancelled requests


class Front:
    """Serves a streaming model or its unary twin, as config.pbtxt says.

    One thread owns the admitted calls' senders: `is_cancelled` racing the final `send` crashes the server.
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
        self._tasks.put(partial(self._deliver, arrivals))

    def _reply(self) -> None:
        watched = time.monotonic()
        while self._running or self._calls or not self._tasks.empty():
            try:
                task = self._tasks.get(timeout=WATCH_EVERY)
                task()
            except queue.Empty:
                pass
            except Exception:  # every other request depends on this thread
                logger.exception("the %s front could not handle a message", self.name)
            if time.monotonic() - watched >= WATCH_EVERY:
                self._watch()
                watched = time.monotonic()

    def _admit(self, sender: Any, chain: Chain, opening: Open) -> str | None:
        if len(self._calls) >= self._max_streams:
            busy = f"the server is busy with {self._max_streams} streams (max_streams): try again shortly"
            sender.send(edge.error_response(busy, "UNAVAILABLE"), edge.FINAL)
            return None
        stream = uuid.uuid4().hex  # never the client's request id, which need not be unique
        self._calls[stream] = self._call_type(sender, chain, self._outputs)
        self._links[chain].open(stream, opening)
        return stream

    def _deliver(self, arrivals: list[Arrival]) -> None:
        for stream, stage, body in arrivals:
            if not (call := self._calls.get(stream)):
                continue
            if isinstance(body, Failed):
                code = "INVALID_ARG" if body.callers_fault else "INTERNAL"
                self._end(stream, edge.error_response(body.message, code))
                continue
            call.add(stage, body)
            if call.complete:
                self._end(stream, call.last_response())

    def _watch(self) -> None:
        for link in self._links.values():
            link.check_heartbeats()
        for stream in [stream for stream, call in self._calls.items() if call.sender.is_cancelled()]:
            self._end(stream, edge.error_response("the request was cancelled", "CANCELLED"))

    def _end(self, stream: str, response: Any) -> None:
        call = self._calls.pop(stream)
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


class SpeechFront(Front):
    name, chains = "speech", (SPEECH_CHAIN,)

    def route(self, inputs: parsing.Inputs) -> tuple[Chain, Open]:
        return SPEECH_CHAIN, parsing.speech(inputs)


class TranscribeFront(Front):
    name, chains = "transcribe", (TEXT_CHAIN,)

    def route(self, inputs: parsing.Inputs) -> tuple[Chain, Open]:
        return TEXT_CHAIN, parsing.transcription(inputs)
