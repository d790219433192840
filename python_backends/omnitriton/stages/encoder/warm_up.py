"""Takes a request's path before the stage has a thread, so that the first caller pays for no first time."""

import queue
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.messages import Body, Failed
from omnitriton.stages.encoder.worker import EncoderJob
from omnitriton.stages.worker import Port, Task, Worker


def run_alone(worker: Worker, request: Callable[[EncoderJob], Coroutine[Any, None, object]]) -> None:
    tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
    sent: list[Body] = []
    job = EncoderJob(Port("encoder", lambda _, body: sent.append(body), tasks.put, lambda: None, "warm-up"))
    result = job.spawn(request(job))
    while not result.done():
        if failures := [body.message for body in sent if isinstance(body, Failed)]:
            raise SetupError(failures[0])
        if not worker.step() or not tasks.empty():
            with suppress(queue.Empty):
                tasks.get(timeout=worker.patience())()
