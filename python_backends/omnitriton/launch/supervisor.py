"""Keeps Triton running. Nothing in it restarts a stage, and its health stays green when one dies."""

import signal
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, Protocol

import psutil

from omnitriton.launch.configuration import gpu_count
from omnitriton.launch.log import Log
from omnitriton.launch.server import Server, run_model
from omnitriton.protocol import draining
from omnitriton.protocol.errors import UNANSWERED, SetupError
from omnitriton.protocol.settings import Settings
from omnitriton.protocol.topology import SETTING_OF
from omnitriton.sdk import Client, OmnitritonError

POLL = 0.5  # seconds
# Seconds that streams in the stages that still work get, before a restart. It outlasts the fronts' wait for a silent
# stage, so that the other streams are told which it was.
RESTART_GRACE = 15.0
FIRST_DELAY = 1.0  # seconds before a restart
LONGEST_DELAY = 60.0  # a server that ran for longer than this starts afresh
STUB_PATIENCE = 1.0  # seconds for which Triton lets a model's process be silent


class Owner(Protocol):
    def say(self, text: str) -> None: ...

    def ready(self) -> None: ...

    def unready(self, cause: str | None) -> None:
        """With no cause, the server is stopping."""

    def busy(self) -> bool:
        """Whether it is still passing streams on."""


class Supervisor:
    """Owns the Triton process, and restarts it. It runs on the main thread, and takes over SIGTERM and SIGINT: the
    first drains, and the second stops.
    """

    def __init__(self, settings: Settings, host: str, port: int, drain_seconds: float, owner: Owner) -> None:
        self._settings = settings
        self._address = (host, port)
        self._drain_seconds = drain_seconds
        self._owner = owner
        served = [stage for stage, setting in SETTING_OF.items() if getattr(settings, setting)]
        self._step_timeout = max(settings.patience(stage) for stage in served)
        self._serving = False
        self._stopping = False
        self._ready_at: float | None = None

    def run(self) -> None:
        """Returns after a drain. Only a first start that fails is an error."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)
        delay = FIRST_DELAY
        while True:
            began = time.monotonic()
            try:
                cause = self._serve()
            except SetupError as error:
                if self._ready_at is None:
                    raise
                cause = f"The restart failed: {error}"
                self._owner.unready(cause)
            if self._stopping:
                return
            if self._ready_at and began < self._ready_at < time.monotonic() - LONGEST_DELAY:
                delay = FIRST_DELAY
            self._owner.say(f"{cause}. Restarting in {delay:g} s")
            time.sleep(delay)
            delay = min(2 * delay, LONGEST_DELAY)

    def _on_signal(self, *_: Any) -> None:
        if self._stopping or not self._serving:
            sys.exit(0)
        self._stopping = True

    def _serve(self) -> str | None:
        log = Log(has_gpu=gpu_count() > 0)
        try:
            with closing(log), run_model(self._settings, *self._address, log.sink) as server:
                self._start(server, log)
                cause = self._watch(server)
                self._drain(server, cause)
                if cause:
                    server.kill()
                return cause and "The server was stopped"
        except SetupError:
            log.check()
            raise
        finally:
            self._serving = False

    def _start(self, server: Server, log: Log) -> None:
        try:
            server.wait_until_ready(log.check)
        except BaseException:
            server.kill()  # Triton would first finish loading
            raise
        log.release()
        self._serving = True
        self._ready_at = time.monotonic()
        self._owner.ready()

    def _watch(self, server: Server) -> str | None:
        """What has gone wrong, or None after a signal."""
        models = server.models()
        answered = time.monotonic()
        with Client(server.url, timeout=10) as client:
            while not self._stopping:
                time.sleep(POLL)
                if (status := server.process.poll()) is not None:
                    return f"Triton has ended with status {status}"
                if dead := [name for name, process in models.items() if not _alive(process)]:
                    return f"The process of {dead[0]} has died"
                if frozen := [name for name, process in models.items() if _frozen(process)]:
                    return f"The process of {frozen[0]} was stopped for over {STUB_PATIENCE:g} s"
                error = _health_error(client)
                if error and (not error.startswith(UNANSWERED) or time.monotonic() - answered > self._step_timeout):
                    return f"Unhealthy: {error}"
                answered = answered if error else time.monotonic()
        return None

    def _drain(self, server: Server, cause: str | None) -> None:
        def ended() -> bool:
            idle = draining.finished(server.repository) and not self._owner.busy()
            return idle or server.process.poll() is not None

        self._owner.unready(cause)
        draining.begin(server.repository)
        time.sleep(POLL)  # until the fronts have seen it
        self._owner.say(cause or "Finishing the open streams. A second signal stops at once")
        seconds = RESTART_GRACE if cause else self._drain_seconds
        if not _wait(ended, seconds):
            self._owner.say(f"Some streams had not ended after {seconds:g} s")
        time.sleep(POLL)  # for the last responses to leave Triton


def _health_error(client: Client) -> str | None:
    try:
        return client.status().get("error")
    except OmnitritonError as error:
        return f"{UNANSWERED}: {error}"


def _state(process: psutil.Process) -> str:
    with suppress(psutil.NoSuchProcess):
        if process.is_running():
            return process.status()
    return psutil.STATUS_DEAD


def _alive(process: psutil.Process) -> bool:
    return _state(process) not in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)


def _frozen(process: psutil.Process) -> bool:
    """Triton frees the requests that it queued for a silent process, which would read them when it woke. It may then
    seem healthy for a while, until Triton aborts on the damage.
    """
    return not _wait(lambda: _state(process) != psutil.STATUS_STOPPED, STUB_PATIENCE)


def _wait(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True
