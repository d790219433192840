"""The first and last stages' way of working: one request at a time, on a thread apart from the engine's."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch

from omnitriton.ops.device import Device
from omnitriton.protocol.messages import Capabilities, DiffusionRequest, Open
from omnitriton.stages.context import StageContext
from omnitriton.stages.diffusion.validation import check_request
from omnitriton.stages.side_threads import SideThreads
from omnitriton.stages.worker import Job, Port, Worker


class SerialWorker(Worker):
    takes: ClassVar[type[Open]]

    def __init__(self, context: StageContext, device: Device | None = None) -> None:
        self.settings = context.settings
        self.capabilities: Capabilities = context.family.capabilities
        self.device = device or context.open_device()
        self._thread = SideThreads("serial", device=self.device)

    def work(self, port: Port, opening: Any) -> None:
        raise NotImplementedError

    def open(self, port: Port, opening: Open) -> Job:
        self.submit(port, opening, self.work)
        return Job()

    def submit(self, port: Port, opening: Open, work: Callable[[Port, Any], None]) -> None:
        if not isinstance(opening, self.takes):
            raise self.refusal()
        if isinstance(opening, DiffusionRequest):
            check_request(opening, self.capabilities)
        self._thread.submit_for(port, partial(self._run, work, port, opening))

    def warm_up(self, work: Callable[[], object]) -> None:
        """On the side thread, since libraries keep their handles and plans by thread."""
        if self.device.is_cuda:
            self._thread.submit(torch.no_grad()(work)).result()
            self.device.release_unused()

    def _run(self, work: Callable[[Port, Any], None], port: Port, opening: Open) -> None:
        with port.guard(), torch.no_grad():
            work(port, opening)
        self.device.release_unused()  # after an error has let go of its tensors
