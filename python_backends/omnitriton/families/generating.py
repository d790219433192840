"""What thinkers and talkers share: a worker that steps an engine, and jobs that each own one generation."""

from omnitriton.engine.engine import Engine
from omnitriton.engine.generation import Generation
from omnitriton.errors import RequestError
from omnitriton.worker import Job, Port, Worker


def check_fits(field: str, tokens: int, context: int) -> None:
    if tokens >= context:
        raise RequestError(field, f"the prompt has {tokens} tokens, and the context holds {context} with the reply")


class GeneratingWorker(Worker):
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.jobs: dict[Generation, GeneratingJob] = {}

    def step(self) -> bool:
        samples = self.engine.step()
        for generation, sample in reversed(samples or ()):  # the youngest first: its listener is waiting
            job = self.jobs[generation]
            with job.port.guard():
                job.take(generation, sample)
        self.engine.pause()
        return samples is not None

    def counters(self) -> dict[str, int]:
        return self.engine.counters()


class GeneratingJob(Job):
    def __init__(self, worker: GeneratingWorker, port: Port) -> None:
        self.port, self.engine, self._jobs = port, worker.engine, worker.jobs
        self.generation: Generation | None = None

    def start(self, generation: Generation, urgent: bool = False) -> None:
        """In a constructor, call this last: a job that fails to be made is never released."""
        self.generation, self._jobs[generation] = generation, self
        self.engine.add(generation, urgent)

    def take(self, generation: Generation, sample: list[int]) -> None:
        raise NotImplementedError

    def release(self) -> None:
        if self.generation:
            self.engine.remove(self.generation)
            del self._jobs[self.generation]
            self.generation = None
