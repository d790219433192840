"""A stage as a Triton model: it takes what each passing envelope has for it, and fills those that wait at it."""

import gc
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import triton_python_backend_utils as pb

from omnitriton.backends.stage.outbox import Outboxes
from omnitriton.backends.stage.stage_loop import StageLoop
from omnitriton.backends.transport import triton_utils
from omnitriton.families import registry
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.messages import Envelope, Message, Report, decode_envelope
from omnitriton.protocol.topology import replica_name
from omnitriton.protocol.tracing import open_tracer
from omnitriton.stages import faults
from omnitriton.stages.side_threads import task_starts

ENVIRONMENT = {  # read when torch and transformers are imported; the operator's own values win
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",  # it warns about the published checkpoints' own configs
    "GOMP_SPINCOUNT": "3000",  # a thread that spins for long takes a core from another stage
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",  # or loading leaves gigabytes stranded between weights
}


class Stage:
    """Owns a stage's worker, its outboxes and their two threads. Triton's request thread takes envelopes in, the engine
    thread steps the worker, and the outboxes' thread answers the envelopes that wait here.
    """

    def initialize(self, args: dict[str, str]) -> None:
        os.environ.update(ENVIRONMENT | os.environ)
        shared, own = triton_utils.configuration(args, "stage")
        shared = registry.fitted(shared)
        self._name = own["stage"]
        family = registry.family_of(own["stage"], shared)
        chosen = shared.of(self._name)
        self._replica = chosen.replica
        self._step_timeout = chosen.patience(self._name)
        self._capabilities = family.capabilities
        self._worker = family.worker(self._name, registry.memory_plan(shared))
        if family.capabilities.model and self._worker.counters().get("ranks", 1) != chosen.ranks:
            raise SetupError(f"the {self._name} of {family.capabilities.model} cannot be split: leave it on one device")
        self._voice_folder = str(chosen.voice_folder)
        self._tracer = open_tracer()
        sys.setswitchinterval(0.001)  # envelopes must not wait out a large step's bookkeeping
        gc.collect()
        gc.freeze()  # a full collection over torch's and transformers' objects would stall every stream
        self._outboxes = Outboxes(lambda owner, lost: self._loop.abandon(owner, lost))
        namespace = Path("/proc/self/ns/pid").readlink()
        role = f"{namespace} {os.getppid()} {args['model_name']}"  # this model, in this Triton
        self._loop: StageLoop = StageLoop(self._name, self._worker, self._outboxes.put, self._tracer, role)
        self._loop.mailbox.close_predecessors()
        self._threads = [self._watched("engine", self._loop.run), self._watched("outbox", self._outboxes.run)]

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                envelope = decode_envelope(pb.get_input_tensor_by_name(request, "in").as_numpy().data)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                sender.send(
                    triton_utils.error_response(f"in: not an envelope: {error}", "INVALID_ARG"), triton_utils.FINAL
                )
            else:
                self._handle(envelope, sender)

    def finalize(self) -> None:
        self._loop.stop()
        self._outboxes.stop()
        for thread in self._threads:
            thread.join(5)
        self._tracer.close()

    def _watched(self, name: str, run: Callable[[], None]) -> threading.Thread:
        def target() -> None:
            try:
                run()
            except BaseException as error:
                faults.record(f"the {name} thread crashed", error)

        return triton_utils.spawn(name, target)

    def _health_error(self) -> str | None:
        now = time.monotonic()
        if now - min([self._loop.step_began or now, *task_starts()]) > self._step_timeout:
            return f"the {self._name} is stuck: a step or task has taken over {self._step_timeout:g} s (step_timeout)"
        return (fault := faults.fault()) and f"the {self._name} has stopped: {fault}"

    def _handle(self, envelope: Envelope, sender: Any) -> None:
        if mine := [message for message in envelope.messages if message.to == self._name]:
            self._loop.deliver(envelope.owner, mine)
        release = partial(self._release, envelope, sender)
        if envelope.wait_at == self._name:
            self._outboxes.notice(envelope.owner, release)
        else:
            self._outboxes.notice(envelope.owner)
            release([])

    def _release(self, envelope: Envelope, sender: Any, added: list[Message]) -> None:
        """Every envelope that leaves also vouches for the engine thread and the side threads."""
        if trouble := self._health_error():
            response = triton_utils.error_response(trouble)
        elif envelope.owner in self._loop.evicted:
            response = triton_utils.error_response(f"the {self._name} dropped streams whose output was not collected")
        else:
            messages = [message for message in envelope.messages if message.to != self._name] + added
            reports = None if envelope.reports is None else [*envelope.reports, self._report()]
            own_address = {self._name: self._loop.mailbox.address}
            addresses = None if envelope.addresses is None else envelope.addresses | own_address
            onward = Envelope(envelope.owner, envelope.wait_at, messages, reports, addresses)
            response = pb.InferenceResponse([triton_utils.packed_tensor("out", onward)])
        sender.send(response, triton_utils.FINAL)

    def _report(self) -> Report:
        name = replica_name(self._name, self._replica)
        counters = self._worker.counters()
        timed = {**counters, "step_seconds": round(self._loop.step_seconds, 6)}
        return Report(name, len(self._loop.streams), timed, self._capabilities, self._voice_folder)
