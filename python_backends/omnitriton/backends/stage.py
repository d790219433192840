"""A stage as a Triton model: it takes what each passing envelope has for it, and fills those that wait at it."""

import gc
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import triton_python_backend_utils as pb

from omnitriton import lines
from omnitriton.backends import edge
from omnitriton.backends.host import Host
from omnitriton.backends.post import Post
from omnitriton.errors import SetupError
from omnitriton.messages import Envelope, Message, Report, decode_envelope
from omnitriton.topology import replica_name

logger = logging.getLogger(__name__)

ENVIRONMENT = {  # read when torch and transformers are imported; the operator's own values win
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",  # it warns about the published checkpoints' own configs
    "GOMP_SPINCOUNT": "3000",  # a thread that spins for long takes a core from another stage
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",  # or loading leaves gigabytes stranded between weights
}


class Stage:
    def initialize(self, args: dict[str, str]) -> None:
        os.environ.update(ENVIRONMENT | os.environ)
        shared, own = edge.configuration(args, "stage")
        self._name, family = own["stage"], lines.family_of(own["stage"], shared)
        chosen = shared.of(self._name)
        self._replica, self._patience = chosen.replica, chosen.patience(self._name)
        self._capabilities, self._worker = family.capabilities, family.worker(self._name)
        if family.capabilities.model and self._worker.counters().get("ranks", 1) != chosen.ranks:
            raise SetupError(f"the {self._name} of {family.capabilities.model} cannot be split: leave it on one device")
        self._voice_folder = str(chosen.voice_folder)
        sys.setswitchinterval(0.001)  # envelopes must not wait out a large step's bookkeeping
        gc.collect()
        gc.freeze()  # a full collection over torch's and transformers' objects would stall every stream
        self._post = Post(lambda owner, lost: self._host.abandon(owner, lost))
        self._host: Host = Host(self._name, self._worker, self._post.put)
        self._crash: str | None = None
        self._threads = [self._watched("engine", self._host.run), self._watched("post", self._post.run)]

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                envelope = decode_envelope(pb.get_input_tensor_by_name(request, "in").as_numpy().data)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                sender.send(edge.error_response(f"in: not an envelope: {error}", "INVALID_ARG"), edge.FINAL)
            else:
                self._handle(envelope, sender)

    def finalize(self) -> None:
        self._host.stop()
        self._post.stop()
        for thread in self._threads:
            thread.join(5)

    def _watched(self, name: str, run: Callable[[], None]) -> threading.Thread:
        def target() -> None:
            try:
                run()
            except BaseException as error:
                logger.exception("the %s thread crashed", name)
                self._crash = f"the {self._name} has stopped: {error}"

        return edge.spawn(name, target)

    def _trouble(self) -> str | None:
        if (began := self._host.turn_began) and time.monotonic() - began > self._patience:
            return f"the {self._name} is stuck: one step has taken over {self._patience:g} s (step_timeout)"
        return self._crash

    def _handle(self, envelope: Envelope, sender: Any) -> None:
        if mine := [message for message in envelope.messages if message.to == self._name]:
            self._host.deliver(envelope.owner, mine)
        release = partial(self._release, envelope, sender)
        if envelope.wait_at == self._name:
            self._post.notice(envelope.owner, release)
        else:
            self._post.notice(envelope.owner)
            release([])

    def _release(self, envelope: Envelope, sender: Any, added: list[Message]) -> None:
        """Every envelope that leaves also vouches for the engine thread."""
        if trouble := self._trouble():
            response = edge.error_response(trouble)
        elif envelope.owner in self._host.evicted:
            response = edge.error_response(f"the {self._name} dropped streams whose output was not collected")
        else:
            messages = [message for message in envelope.messages if message.to != self._name] + added
            reports = None if envelope.reports is None else [*envelope.reports, self._report()]
            onward = Envelope(envelope.owner, envelope.wait_at, messages, reports)
            response = pb.InferenceResponse([edge.packed_tensor("out", onward)])
        sender.send(response, edge.FINAL)

    def _report(self) -> Report:
        name, counters = replica_name(self._name, self._replica), self._worker.counters()
        timed = {**counters, "step_seconds": round(self._host.step_seconds, 6)}
        return Report(name, len(self._host.streams), timed, self._capabilities, self._voice_folder)
