"""The `speech_live` model: text comes in pieces that share a `sequence_id`, and audio leaves on the first request."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import triton_python_backend_utils as pb

from omnitriton.backends import edge, parsing
from omnitriton.backends.fronts import SpeakingFront
from omnitriton.errors import RequestError
from omnitriton.messages import Close, Text


@dataclass
class _Session:
    stream: str | None  # none if it was refused
    heard: float
    characters: int = 0


class LiveFront(SpeakingFront):
    name = "speech_live"

    def initialize(self, args: dict[str, str]) -> None:
        self._sessions: dict[int | str, _Session] = {}
        self._patience = float(edge.config_parameters(args)["max_idle_seconds"])
        super().initialize(args)

    def receive(self, request: Any, inputs: parsing.Inputs) -> None:
        flags, key, sender = request.flags(), request.correlation_id(), request.get_response_sender()
        if flags & pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
            self._tasks.put(partial(self._start, key, sender, inputs))
        else:
            self._tasks.put(partial(self._add, key, sender, inputs))
        if flags & pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
            self._tasks.put(partial(self._close, key))

    def _start(self, key: int | str, sender: Any, inputs: parsing.Inputs) -> None:
        self._fail(key, RequestError("sequence_id", "another request started a sequence with the same id"))
        try:
            opening = parsing.speech(inputs, live=True)
        except RequestError as error:
            sender.send(edge.refusal(error), edge.FINAL)
            self._sessions[key] = _Session(None, time.monotonic())
        else:
            self._sessions[key] = _Session(self._admit(sender, self.find_chain(), opening), time.monotonic())

    def _add(self, key: int | str, sender: Any, inputs: parsing.Inputs) -> None:
        """A later piece has no response of its own. What goes wrong is said on the first request."""
        sender.send(flags=edge.FINAL)
        if not (session := self._sessions.get(key)):
            return
        try:
            text = inputs.verbatim("text_input")
            session.heard, session.characters = time.monotonic(), session.characters + len(text)
            parsing.check_length("text_input", session.characters, parsing.LONGEST_SPEECH)
        except RequestError as error:
            self._fail(key, error)
        else:
            self._links[self._chain].send(session.stream, Text(text))

    def _close(self, key: int | str) -> None:
        if session := self._sessions.pop(key, None):
            self._links[self._chain].send(session.stream, Close())

    def _fail(self, key: int | str, error: RequestError) -> None:
        if (session := self._sessions.pop(key, None)) and session.stream in self._calls:
            self._end(session.stream, edge.refusal(error))

    def _watch(self) -> None:
        super()._watch()
        for key in [
            key for key, session in self._sessions.items() if time.monotonic() - session.heard > self._patience
        ]:
            self._fail(key, RequestError("sequence_end", f"no text came for {self._patience:g} s (max_idle_seconds)"))
