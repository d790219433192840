"""Runs tritonserver as a child process, on a repository of its own."""

import ctypes
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from omnitriton import settings
from omnitriton.client import Client, OmnitritonError
from omnitriton.errors import SetupError
from omnitriton.launch import repository, triton

PR_SET_PDEATHSIG = 1
EXIT_TIMEOUT = 10  # seconds that Triton has to end its requests


class Server(NamedTuple):
    process: subprocess.Popen[bytes]
    url: str  # gRPC

    def wait_until_ready(self) -> None:
        """Returns once every stage is warm, and each chain has carried a request."""
        while self.process.poll() is None:
            with Client(self.url, timeout=120) as client, suppress(OmnitritonError):
                if not (status := client.status())["healthy"]:
                    raise SetupError(status["error"])
                _warm(client, status["fronts"])
                return
            time.sleep(0.2)
        raise SetupError(f"tritonserver stopped with status {self.process.returncode}; its log gives the cause")


def _warm(client: Client, fronts: list[str]) -> None:
    brief = {"max_tokens": 2}
    try:
        if "chat" in fronts:
            client.chat("Hi", modalities=["text"], max_tokens=1).result()
            client.chat("Hi", max_tokens=2, talker=brief).result()
        if "speech" in fronts:
            client.speak("Hi", talker=brief).result()
            client.speak_live(["Hi"], talker=brief).result()
    except OmnitritonError as error:
        raise SetupError(f"the first request failed: {error}") from None


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise SetupError(f"cannot listen on {host}, port {port}: {error}") from None


def free_port() -> int:
    """The first of four free ports in a row, below the range that outgoing connections use."""
    while True:
        first = 20_000 + int.from_bytes(os.urandom(2), "big") % 10_000
        with suppress(SetupError):
            for port in range(first, first + 4):
                listen("127.0.0.1", port).close()
            return first


@contextmanager
def run_triton(
    models: Path, host: str, port: int, log: IO[bytes] | None = None, more: Sequence[str] = ()
) -> Iterator[Server]:
    """HTTP is on `port`, gRPC on the next and metrics on the third. Nothing of the server outlives the block."""
    address, flags = f"[{host}]" if ":" in host else host, [f"--model-repository={models}", *more]
    for offset, kind in enumerate(("http", "grpc", "metrics")):
        listen(host, port + offset).close()
        flags += [f"--{kind}-port={port + offset}", f"--{kind}-address={address if kind == 'grpc' else host}"]
    region = f"omnitriton_{os.getpid()}_{port}_"
    flags += [f"--exit-timeout-secs={EXIT_TIMEOUT}", f"--backend-config=python,shm-region-prefix-name={region}"]
    arguments, environment = triton.command([*flags, "--log-info=false", "--model-load-thread-count=16"])
    for variable in settings.VARIABLES.values():  # they are in the repository already, under the command line's
        environment.pop(variable, None)
    process = subprocess.Popen(
        arguments, env=environment, stdout=log, stderr=log, start_new_session=True, preexec_fn=_die_with_parent
    )
    try:
        yield Server(process, f"{ {'0.0.0.0': '127.0.0.1', '::': '[::1]'}.get(host, address) }:{port + 1}")
    finally:
        _stop(process)
        for leftover in Path("/dev/shm").glob(f"{region}*"):
            leftover.unlink(missing_ok=True)


@contextmanager
def run_model(chosen: settings.Settings, host: str, port: int, log: IO[bytes] | None = None) -> Iterator[Server]:
    with tempfile.TemporaryDirectory(prefix="omnitriton-") as models:
        repository.build(Path(models), chosen)
        with run_triton(Path(models), host, port, log) as server:
            yield server


_prctl = ctypes.CDLL(None).prctl


def _die_with_parent() -> None:
    _prctl(PR_SET_PDEATHSIG, signal.SIGTERM)


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(EXIT_TIMEOUT + 5)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
