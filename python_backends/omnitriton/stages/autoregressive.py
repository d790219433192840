"""What thinkers and talkers share: a worker that steps an engine, and jobs that each own one generation."""

from collections.abc import Callable
from concurrent.futures import Future

from omnitriton.engine.dense_prefill import AdmissionError
from omnitriton.engine.engine import Engine
from omnitriton.engine.generation import Generation
from omnitriton.engine.scheduler import IDLE_AFTER
from omnitriton.protocol.errors import RequestError
from omnitriton.stages.tasks import resolve, wait
from omnitriton.stages.worker import Job, Port, Worker


def check_fits(field: str, tokens: int, context: int) -> None:
    if tokens >= context:
        raise RequestError(field, f"the prompt has {tokens} tokens, and the context holds {context} with the reply")


class AutoregressiveWorker(Worker):
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.jobs: dict[Generation, AutoregressiveJob] = {}

    def step(self) -> bool:
        try:
            samples = self.engine.step()
        except AdmissionError as failure:
            self.jobs[failure.generation].port.fail(failure)
            return True
        for generation, sample in reversed(samples or ()):  # the youngest first: its listener is waiting
            job = self.jobs[generation]
            try:  # `guard` costs as much as the call
                job.take(generation, sample)
            except Exception as error:
                job.port.fail(error)
        self.engine.pause()
        return samples is not None

    def patience(self) -> float | None:
        """Those that wait may soon have the place of an idle one."""
        return IDLE_AFTER / 4 if self.engine.waiting else None

    def counters(self) -> dict[str, int]:
        return self.engine.counters()


class AutoregressiveJob(Job):
    def __init__(self, worker: AutoregressiveWorker, port: Port) -> None:
        self.port = port
        self.engine = worker.engine
        self._jobs = worker.jobs
        self.generation: Generation | None = None

    def start(self, generation: Generation, urgent: bool = False) -> None:
        """In a constructor, call this last: a job that fails to be made is never released."""
        generation.background = self.port.background
        self.generation = generation
        self._jobs[generation] = self
        self.engine.add(generation, urgent)

    def take(self, generation: Generation, sample: list[int]) -> None:
        raise NotImplementedError

    def release(self) -> None:
        if self.generation:
            self.engine.remove(self.generation)
            del self._jobs[self.generation]
            self.generation = None


async def generate(
    worker: AutoregressiveWorker, port: Port, generation: Generation, take: Callable[[int], bool]
) -> bool:
    """`take` gets each token, and says whether that is the last. False if its length ended it."""
    job = _Decoding(worker, port, take)
    job.start(generation)
    try:
        return await wait(job.ended)
    finally:
        job.release()


class _Decoding(AutoregressiveJob):
    """One generation, which a coroutine waits for."""

    def __init__(self, worker: AutoregressiveWorker, port: Port, take: Callable[[int], bool]) -> None:
        super().__init__(worker, port)
        self.ended: Future[bool] = Future()
        self._take = take

    def take(self, generation: Generation, sample: list[int]) -> None:
        stopped = self._take(sample[0])
        if stopped or generation.samples == generation.max_samples:
            self.release()
            resolve(self.ended, stopped)
