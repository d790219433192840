"""The dit stage. Requests join and leave between steps."""

import logging
from typing import Any, Generic

import torch

from omnitriton.engine.steps import Kind, StepScheduler
from omnitriton.errors import SetupError
from omnitriton.families.drawing.checks import check_limits
from omnitriton.families.drawing.parts import Parts
from omnitriton.messages import Denoising, Open, Progress, Rendering
from omnitriton.worker import Job, Port, Worker

logger = logging.getLogger(__name__)


def step_cache() -> Any:
    try:
        import cache_dit
    except ModuleNotFoundError:
        raise SetupError("cache_backend: cache_dit needs omnitriton's `cache-dit` extra") from None
    return cache_dit


def step_cache_config(blocks: int, **more: Any) -> Any:
    """cache-dit's defaults. It always runs the first 8 blocks, which a shallow model does not have."""
    return step_cache().DBCacheConfig(Fn_compute_blocks=min(8, max(blocks // 2, 1)), **more)


class DenoisingWorker(Worker, Generic[Kind]):
    def __init__(self, parts: Parts) -> None:
        self.settings, self.device = parts.settings, parts.device
        self.caches_steps = self.settings.cache_backend == "cache_dit"
        self.scheduler = StepScheduler[Kind](one_at_a_time=self.caches_steps)
        self.jobs: dict[Kind, _Job] = {}
        self._steps = self._batched_steps = 0

    def make_runs(self, opening: Denoising) -> list[Kind]:
        """They take nothing of the device until their first step."""
        raise NotImplementedError

    def advance(self, batch: list[Kind]) -> None:
        """If it fails, runs that shared the step must be able to take it again."""
        raise NotImplementedError

    def result(self, opening: Denoising, runs: list[Kind]) -> Rendering | None:
        """None until all have ended."""
        raise NotImplementedError

    def discard(self, run: Kind) -> None:
        """For a run that has left the scheduler."""

    def open(self, port: Port, opening: Open) -> Job:
        if not isinstance(opening, Denoising):
            raise self.refusal()
        check_limits(opening.parameters, self.settings)  # anyone can call a stage
        return _Job(self, port, opening)

    def step(self) -> bool:
        if not (batch := self.scheduler.plan()):
            return False
        if len(batch) == 1:
            with self.jobs[batch[0]].port.guard():
                self._take(batch)
        else:
            self._take_together(batch)
        for job in dict.fromkeys(self.jobs[run] for run in batch):
            with job.port.guard():
                job.report()
        return True

    def counters(self) -> dict[str, int]:
        runs = list(self.scheduler.runs)
        running = sum(run.done > 0 for run in runs)
        counts = {"steps": self._steps, "batched_steps": self._batched_steps}
        return {"running": running, "waiting": len(runs) - running, **counts}

    def _take(self, batch: list[Kind]) -> None:
        self.device.activate()
        with torch.no_grad():
            self.advance(batch)
        self.device.synchronize()  # so that progress is true, and a cancelled run has nothing queued
        self.scheduler.record(batch)
        self._steps, self._batched_steps = self._steps + 1, self._batched_steps + (len(batch) > 1)

    def _take_together(self, batch: list[Kind]) -> None:
        """After a failure, such as running out of memory, each goes on alone and answers for itself."""
        try:
            self._take(batch)
        except Exception as error:
            logger.warning("a step of %d pictures failed, so they go on one by one: %s", len(batch), error)
            for run in batch:
                run.key = None


class _Job(Job):
    def __init__(self, worker: DenoisingWorker, port: Port, opening: Denoising) -> None:
        self.port, self._worker, self._opening = port, worker, opening
        self._runs, self._reported = worker.make_runs(opening), 0
        for run in self._runs:
            worker.jobs[run] = self
            worker.scheduler.add(run)

    def report(self) -> None:
        if (done := sum(run.done for run in self._runs)) > self._reported:
            self._reported = done
            self.port.reply(Progress(min(done / sum(run.steps for run in self._runs), 1)))
        if rendering := self._worker.result(self._opening, self._runs):
            self.port.forward(rendering)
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
