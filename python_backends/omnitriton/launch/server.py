"""Runs tritonserver as a child process, on a repository of its own."""

import io
import logging
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import psutil
import soundfile

from omnitriton.distributed.processes import tied
from omnitriton.launch import repository, triton
from omnitriton.launch.scratch import temporary_repository
from omnitriton.protocol import settings
from omnitriton.protocol.errors import UNANSWERED, SetupError
from omnitriton.protocol.spans import TRACE_HEADERS
from omnitriton.protocol.tracing import tracing_enabled
from omnitriton.sdk import SAMPLE_RATE, Client, OmnitritonError

logger = logging.getLogger(__name__)

EXIT_TIMEOUT = 10  # seconds that Triton has to end its requests
COMPLETE = "--disable-auto-complete-config"  # ours are complete, and it would start every model twice
BRIEF = {"max_tokens": 2}


class Server(NamedTuple):
    process: subprocess.Popen[bytes]
    url: str  # gRPC
    repository: Path

    def wait_until_ready(self, check: Callable[[], None] = lambda: None) -> None:
        """Returns once every stage is warm, and each chain has carried a request. `check` may end the wait."""
        while self.process.poll() is None:
            check()
            with Client(self.url, timeout=120) as client, suppress(OmnitritonError):
                status = client.status()
                if status["healthy"]:
                    return _warm(client, status["fronts"])
                if not status["error"].startswith(UNANSWERED):
                    raise SetupError(status["error"])
            time.sleep(0.2)
        raise SetupError(f"tritonserver stopped with status {self.process.returncode}; its log gives the cause")

    def models(self) -> dict[str, psutil.Process]:
        """Each Python model's process."""
        found: dict[str, psutil.Process] = {}
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self.process.pid).children():
                found |= {Path(word).parts[-3]: child for word in child.cmdline() if word.endswith("/1/model.py")}
        return found

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)


def _warm(client: Client, fronts: list[str]) -> None:
    try:
        if "chat" in fronts:
            _warm_chat(client)
        if "speech" in fronts:
            client.speak("Hi", talker=BRIEF).result()
            client.speak_live(["Hi"], talker=BRIEF).result()
        if "transcribe" in fronts and "chat" not in fronts:  # a chat has been through its chain
            client.transcribe(_silence(), vad_filter=False, max_tokens=2).result()
    except OmnitritonError as error:
        raise SetupError(f"the first request failed: {error}") from None


def _warm_chat(client: Client) -> None:
    """An LLM that is served elsewhere may come up later, and speech and transcription do not need it."""
    try:
        client.chat("Hi", modalities=["text"], max_tokens=1).result()
        client.chat("Hi", max_tokens=2, talker=BRIEF).result()
    except OmnitritonError as error:
        if not any(stage.get("llm_requests") for stage in client.status().get("stages", {}).values()):
            raise
        logger.warning("Starting without the LLM. Chats fail until it answers: %s", error)


def _silence() -> bytes:
    file = io.BytesIO()
    soundfile.write(file, np.zeros(SAMPLE_RATE, np.int16), SAMPLE_RATE, format="WAV")
    return file.getvalue()


def grpc_url(host: str, port: int) -> str:
    """How to reach, from this machine, a Triton that listens on `host` with HTTP on `port`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]:{port + 1}" if ":" in host else f"{host}:{port + 1}"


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
    address = f"[{host}]" if ":" in host else host
    flags = [f"--model-repository={models}", *more]
    for offset, kind in enumerate(("http", "grpc", "metrics")):
        listen(host, port + offset).close()
        flags += [f"--{kind}-port={port + offset}", f"--{kind}-address={address if kind == 'grpc' else host}"]
    if tracing_enabled():  # so that a client's own instrumentation is enough
        flags += [f"--{kind}-header-forward-pattern=^({'|'.join(TRACE_HEADERS)})$" for kind in ("http", "grpc")]
    region = f"omnitriton_{os.getpid()}_{port}_"
    flags += [f"--exit-timeout-secs={EXIT_TIMEOUT}", f"--backend-config=python,shm-region-prefix-name={region}"]
    arguments, environment = triton.command([*flags, "--log-info=false", "--model-load-thread-count=16"])
    for variable in settings.VARIABLES.values():  # they are in the repository already, under the command line's
        environment.pop(variable, None)
    process = subprocess.Popen(
        tied(arguments, signal.SIGTERM), env=environment, stdout=log, stderr=log, start_new_session=True
    )
    server = Server(process, grpc_url(host, port), models)
    try:
        yield server
    finally:
        try:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_TIMEOUT + 5)
        finally:
            server.kill()
            process.wait()
            for leftover in Path("/dev/shm").glob(f"{region}*"):
                leftover.unlink(missing_ok=True)


@contextmanager
def run_model(chosen: settings.Settings, host: str, port: int, log: IO[bytes] | None = None) -> Iterator[Server]:
    with temporary_repository() as models:
        repository.build(models, chosen)
        with run_triton(models, host, port, log, [COMPLETE]) as server:
            yield server
