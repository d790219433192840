"""A front's way to the `metrics` model."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import triton_python_backend_utils as pb

from omnitriton.backends.transport import triton_utils
from omnitriton.protocol.messages import Outcome
from omnitriton.protocol.timing import Timing

EVERY = 1.0  # seconds


class MetricsClient:
    """A front's outcomes, sent once a second. They are dropped if the repository has no `metrics` model."""

    def __init__(self, prefix: str, front: str, busy: Callable[[], bool]) -> None:
        self._model = f"{prefix}metrics"
        self._front = front
        self._busy = busy
        self._outcomes: deque[Outcome] = deque()
        self._stopped = threading.Event()
        self._thread = triton_utils.spawn("metrics", self._run)

    def add(self, reason: str, timing: Timing) -> None:
        self._outcomes.append(Outcome(self._front, reason, timing))

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(EVERY)

    def _run(self) -> None:
        settled = True
        while not self._stopped.wait(EVERY):
            outcomes = [self._outcomes.popleft() for _ in range(len(self._outcomes))]
            if outcomes or self._busy() or not settled:
                settled = True
                with suppress(triton_utils.BrokenChain):
                    response = triton_utils.call(self._model, outcomes, ["settled"])
                    settled = bool(pb.get_output_tensor_by_name(response, "settled").as_numpy()[0])
