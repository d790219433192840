"""A side thread reports to its stage's heartbeat, as the engine thread does."""

import os
import threading
import time
from types import SimpleNamespace

import pytest

from omnitriton.client import OmnitritonError
from omnitriton.protocol.messages import Failed
from omnitriton.stages import faults
from omnitriton.stages.side_threads import SideThreads, task_starts
from omnitriton.stages.worker import Port
from tests.support import servers


def test_only_a_running_task_is_reported():
    started = threading.Event()
    finish = threading.Event()
    before = time.monotonic()
    with SideThreads("test") as threads:
        threads.submit(lambda: (started.set(), finish.wait()))
        threads.submit(int)  # which waits its turn
        started.wait()
        running = [start for start in task_starts() if start >= before]
        finish.set()
    assert len(running) == 1
    assert not set(running) & set(task_starts())


def test_an_error_fails_its_stream_and_the_streams_later_tasks_are_left_out():
    sent = []
    port = Port("talker", lambda _, body: sent.append(body), id, id)
    with SideThreads("test") as threads:
        threads.submit_for(port, lambda: 1 / 0)
        threads.submit_for(port, lambda: sent.append("ran"))
    assert sent == [Failed("the talker failed: ZeroDivisionError: division by zero")]


def fail(error):
    raise error


@pytest.fixture
def healthy(monkeypatch):
    monkeypatch.setattr(faults, "_fault", None)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "its GPU cannot be used again"),
        (RuntimeError("Triton Error [CUDA]: device-side assert triggered"), "its GPU cannot be used again"),
        (SystemExit(), "a side thread died"),
        (RuntimeError("CUDA error: out of memory"), ""),
        (RuntimeError("there is no voice 'CUDA error: misaligned address'"), ""),
    ],
)
@pytest.mark.parametrize("guarded", [False, True])
def test_only_an_error_that_no_later_request_would_survive_is_a_fault(healthy, error, cause, guarded):
    port = Port("talker", lambda *_: None, id, id)
    with SideThreads("test") as threads:
        threads.submit_for(port, lambda: fail(error)) if guarded else threads.submit(fail, error)
    assert (faults.fault() or "").partition(":")[0] == cause


def test_a_thread_that_cannot_start_is_a_fault(healthy):
    with SideThreads("test", device=SimpleNamespace(use_side_stream=lambda: 1 / 0)) as threads:
        threads.submit(int)
    assert faults.fault() == "a side thread could not start: ZeroDivisionError: division by zero"


@pytest.mark.slow
def test_a_side_thread_that_hangs_makes_its_stage_unhealthy(tiny_cosy, tmp_path):
    """The stored voice is a pipe that nobody writes to, as on a network drive that has gone."""
    settings = {"data_dir": tmp_path, "step_timeout": 5}
    with servers.built(tmp_path / "models", tiny_cosy, **settings) as server:
        (tmp_path / "voices").mkdir()
        os.mkfifo(tmp_path / "voices/ada.json")
        with pytest.raises(OmnitritonError, match="the talker is stuck"):
            server.client.speak("Hello", voice="ada").result()
        assert "the talker is stuck" in server.client.status()["error"]
