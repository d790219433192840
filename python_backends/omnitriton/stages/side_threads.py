"""Threads that work beside a stage's engine thread, and report to its heartbeat as that does."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from omnitriton.stages import faults
from omnitriton.stages.worker import Port, Task

if TYPE_CHECKING:
    from omnitriton.ops.device import Device

T = TypeVar("T")

_began: dict[int, float] = {}  # by thread, for the tasks that are running. A stage is a process, so all are its own


class SideThreads(ThreadPoolExecutor):
    """No task may last longer than `step_timeout`. With a `device`, each thread has a stream of its own there."""

    def __init__(self, name: str, count: int = 1, device: "Device | None" = None) -> None:
        super().__init__(count, name, partial(_prepare, device) if device else None)

    def submit(self, task: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        return super().submit(_timed, partial(task, *arguments, **keywords))

    def submit_for(self, port: Port, task: Task) -> Future[None]:
        """It is left out if its stream has ended by then, and an error in it fails that stream."""
        return self.submit(port.run, task)


def task_starts() -> list[float]:
    """When each running task began."""
    return list(_began.values())


def _prepare(device: "Device") -> None:
    """If this fails, the executor runs no task again."""
    try:
        device.use_side_stream()
    except Exception as error:
        faults.record("a side thread could not start", error)
        raise


def _timed(task: Callable[[], T]) -> T:
    thread = threading.get_ident()
    _began[thread] = time.monotonic()
    try:
        return task()
    except Exception as error:
        faults.record_if_sticky(error)
        raise
    except BaseException as error:  # such as a library's panic: no guard catches it, so a stream would wait for ever
        faults.record("a side thread died", error)
        raise
    finally:
        del _began[thread]
