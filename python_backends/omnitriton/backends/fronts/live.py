"""The `speech_live` model: text comes in pieces that share a `sequence_id`, and audio leaves on the first request."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import triton_python_backend_utils as pb

from omnitriton.backends.fronts import parsing
from omnitriton.backends.fronts.base import Caller, Route
from omnitriton.backends.fronts.speech import SpeakingFront
from omnitriton.backends.transport import triton_utils
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Body, Close, Text


@dataclass
class _Session:
    stream: str  # which is in no call if it was refused, or has ended
    last_text_at: float
    characters: int = 0


class LiveFront(SpeakingFront):
    """Owns the open sequences, by their ids. Triton's request thread only queues each piece, and the reply thread
    handles it.
    """

    name = "speech_live"

    def initialize(self, args: dict[str, str]) -> None:
        self._sessions: dict[int | str, _Session] = {}
        super().initialize(args)

    def receive(self, request: Any, caller: Caller, inputs: parsing.Inputs) -> bool:
        flags = request.flags()
        key = request.correlation_id()
        handle = self._start if flags & pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START else self._add
        self._mailbox.put(partial(handle, key, caller, inputs))
        if flags & pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
            self._mailbox.put(partial(self._close, key))
        return True

    def _start(self, key: int | str, caller: Caller, inputs: parsing.Inputs) -> None:
        caller = self._described(caller, inputs)
        self._fail(key, RequestError("sequence_id", "another request started a sequence with the same id"))
        try:
            inputs.check_size()
            opening = parsing.speech(inputs, live=True)
        except RequestError as error:
            self._answer(caller, "refused", triton_utils.refusal(error))
        except Exception as error:  # on the reply thread, so Triton would not answer for us
            self._answer(caller, "error", triton_utils.error_response(f"the front failed: {type(error).__name__}"))
            raise
        else:
            self._sessions[key] = _Session(caller.stream, time.monotonic(), len(opening.text))
            self._admit(caller, Route(self.find_chain(), opening))

    def _add(self, key: int | str, caller: Caller, inputs: parsing.Inputs) -> None:
        """A later piece has no response of its own. What goes wrong is said on the first request."""
        caller.sender.send(flags=triton_utils.FINAL)
        if not (session := self._sessions.get(key)):
            return
        try:
            text = inputs.verbatim("text_input")
            session.last_text_at = time.monotonic()
            session.characters += len(text)
            inputs.check_length("text_input", session.characters, "max_speech_characters")
        except RequestError as error:
            self._fail(key, error)
        else:
            self._pass_on(session, Text(text))

    def _close(self, key: int | str) -> None:
        if session := self._sessions.pop(key, None):
            self._pass_on(session, Close())

    def _pass_on(self, session: _Session, body: Body) -> None:
        if call := self._calls.get(session.stream):
            call.chain_client.send(session.stream, body)

    def _fail(self, key: int | str, error: RequestError) -> None:
        if (session := self._sessions.pop(key, None)) and session.stream in self._calls:
            self._end(session.stream, "refused", triton_utils.refusal(error))

    def _watch(self) -> None:
        super()._watch()
        idle_limit = self._settings.max_idle_seconds
        idle = [key for key, session in self._sessions.items() if time.monotonic() - session.last_text_at > idle_limit]
        for key in idle:
            self._fail(key, RequestError("sequence_end", f"no text came for {idle_limit:g} s (max_idle_seconds)"))
