"""A stage as a Triton model: it takes what each passing envelope has for it, and fills those that wait at it."""

import gc
import logging
import os
import sys
from functools import partial
from typing import Any

import msgspec
import triton_python_backend_utils as pb

from omnitriton import lines, settings
from omnitriton.backends import edge
from omnitriton.backends.host import Host
from omnitriton.backends.post import Post
from omnitriton.messages import Envelope, Message, Report, decode_envelope

logger = logging.getLogger(__name__)

ENVIRONMENT = {  # read when torch and transformers are imported; the operator's own values win
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",  # it warns about the published checkpoints' own configs
    "GOMP_SPINCOUNT": "3000",  # a thread that spins for long takes a core from another stage
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",  # or loading leaves gigabytes stranded between weights
}


class Stage:
    def initialize(self, args: dict[str, str]) -> None:
        edge.check_numpy()
        os.environ.update(ENVIRONMENT | os.environ)
        parameters = edge.config_parameters(args)
        self._name = parameters.pop("stage")
        chosen = settings.parse(parameters | settings.from_environment())
        family = lines.family_of(self._name, chosen)
        self._capabilities, self._worker = family.capabilities, family.worker(self._name)
        self._voice_folder = str(chosen.voice_folder)
        sys.setswitchinterval(0.001)  # envelopes must not wait out a large step's bookkeeping
        gc.collect()
        gc.freeze()  # a full collection over torch's and transformers' objects would stall every stream
        self._post = Post(lambda owner, lost: self._host.abandon(owner, lost))
        self._host: Host = Host(self._name, self._worker, self._post.put)
        self._crash: str | None = None
        self._threads = [edge.spawn("engine", self._run_engine), edge.spawn("post", self._post.run)]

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

    def _run_engine(self) -> None:
        try:
            self._host.run()
        except Exception as error:
            logger.exception("the %s's engine crashed", self._name)
            self._crash = f"the {self._name} has stopped: {error}"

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
        if self._crash:
            response = edge.error_response(self._crash)
        elif envelope.owner in self._host.evicted:
            response = edge.error_response(f"the {self._name} dropped streams whose output was not collected")
        else:
            messages = [message for message in envelope.messages if message.to != self._name] + added
            reports = None if envelope.reports is None else [*envelope.reports, self._report()]
            onward = Envelope(envelope.owner, envelope.wait_at, messages, reports)
            response = pb.InferenceResponse([edge.envelope_tensor("out", onward)])
        sender.send(response, edge.FINAL)

    def _report(self) -> Report:
        return Report(
            self._name, len(self._host.streams), self._worker.counters(), self._capabilities, self._voice_folder
        )
