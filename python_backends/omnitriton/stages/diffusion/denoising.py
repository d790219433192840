"""The dit stage. Requests join and leave between steps."""

import logging
from importlib.util import find_spec
from typing import Any, Generic

import torch

from omnitriton.engine.diffusion_scheduler import DiffusionScheduler, RunT
from omnitriton.ops.device import Device
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.lazy import lazy
from omnitriton.protocol.messages import DitRequest, Open, Progress, VaeRequest
from omnitriton.protocol.settings import Settings
from omnitriton.stages.diffusion.validation import check_limits
from omnitriton.stages.worker import Job, Port, Worker

cache_dit = lazy("cache_dit")
logger = logging.getLogger(__name__)


def step_cache_config(blocks: int, **more: Any) -> Any:
    """cache-dit's defaults. It always runs the first 8 blocks, which a shallow model does not have."""
    return cache_dit.DBCacheConfig(Fn_compute_blocks=min(8, max(blocks // 2, 1)), **more)


class DenoisingWorker(Worker, Generic[RunT]):
    """Owns the scheduler, and knows each run's job. The dit stage's engine thread runs it."""

    def __init__(self, settings: Settings, device: Device) -> None:
        self.settings = settings
        self.device = device
        self.caches_steps = self.settings.cache_backend == "cache_dit"
        if self.caches_steps and not find_spec("cache_dit"):
            raise SetupError("cache_backend: cache_dit needs omnitriton's `cache-dit` extra")
        self.scheduler = DiffusionScheduler[RunT](self.caches_steps, settings.max_num_seqs)
        self.jobs: dict[RunT, _Job] = {}
        self._steps = 0
        self._batched_steps = 0

    def make_runs(self, opening: DitRequest) -> list[RunT]:
        """They take nothing of the device until their first step."""
        raise NotImplementedError

    def advance(self, batch: list[RunT]) -> None:
        """If it fails, runs that shared the step must be able to take it again."""
        raise NotImplementedError

    def result(self, opening: DitRequest, runs: list[RunT]) -> VaeRequest | None:
        """None until all have ended."""
        raise NotImplementedError

    def discard(self, run: RunT) -> None:
        """For a run that has left the scheduler."""

    def open(self, port: Port, opening: Open) -> Job:
        if not isinstance(opening, DitRequest):
            raise self.refusal()
        check_limits(opening.parameters, self.settings)  # anyone can call a stage
        return _Job(self, port, opening)

    def step(self) -> bool:
        if not (batch := self.scheduler.plan()):
            return False
        if len(batch) == 1:
            with self.jobs[batch[0]].port.guard():
                self._run_step(batch)
        else:
            self._run_shared_step(batch)
        for job in dict.fromkeys(self.jobs[run] for run in batch):
            with job.port.guard():
                job.report()
        return True

    def counters(self) -> dict[str, int]:
        runs = list(self.scheduler.runs)
        running = sum(run.done > 0 for run in runs)
        counts = {"steps": self._steps, "batched_steps": self._batched_steps}
        return {"running": running, "waiting": len(runs) - running, **counts}

    def _run_step(self, batch: list[RunT]) -> None:
        self.device.activate()
        with torch.no_grad():
            self.advance(batch)
        self.device.synchronize()  # so that progress is true, and a cancelled run has nothing queued
        self.scheduler.record(batch)
        self._steps += 1
        self._batched_steps += len(batch) > 1

    def _run_shared_step(self, batch: list[RunT]) -> None:
        """After a failure, such as running out of memory, each goes on alone and answers for itself."""
        try:
            self._run_step(batch)
        except Exception as error:
            logger.warning("a step of %d pictures failed, so they go on one by one: %s", len(batch), error)
            for run in batch:
                run.key = None


class _Job(Job):
    def __init__(self, worker: DenoisingWorker, port: Port, opening: DitRequest) -> None:
        self.port = port
        self._worker = worker
        self._opening = opening
        self._runs = worker.make_runs(opening)
        self._reported = 0
        for run in self._runs:
            worker.jobs[run] = self
            worker.scheduler.add(run)

    def report(self) -> None:
        if (done := sum(run.done for run in self._runs)) > self._reported:
            self._reported = done
            self.port.reply(Progress(min(done / sum(run.steps for run in self._runs), 1)))
        if vae_request := self._worker.result(self._opening, self._runs):
            self.port.forward(vae_request)
            self.port.finish()
        else:
            self._retire([run for run in self._runs if run.done == run.steps and len(self._runs) > 1])

    def release(self) -> None:
        self._retire(self._runs)
        if not self._worker.jobs or self._reported < sum(run.steps for run in self._runs):
            self._worker.device.release_unused()

    def _retire(self, runs: list[Any]) -> None:
        for run in runs:
            if self._worker.jobs.pop(run, None):
                self._worker.scheduler.remove(run)
                self._worker.discard(run)
