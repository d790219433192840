"""`omnitriton serve`, as an operator runs it."""

import os
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from omnitriton.launch.server import Server, free_port
from tests.support.servers import OMNITRITON, Running, wait_for


class Launch(Running):
    def __init__(self, folder, *arguments, **environment):
        port = free_port()
        self.log = folder / "log"
        command = [OMNITRITON, "serve", *map(str, arguments), "--triton-port", str(port), "--port", str(port + 3)]
        with self.log.open("w") as log:
            super().__init__(psutil.Popen(command, cwd=folder, env=os.environ | environment, stderr=log), port)
        self.gateway = f"http://127.0.0.1:{port + 3}"
        self.descendants = set()

    def health(self):
        try:
            return urllib.request.urlopen(f"{self.gateway}/health", timeout=30).status
        except urllib.error.HTTPError as error:
            return error.code
        except OSError:
            return None

    def wait_for_health(self, code):
        """Returns the seconds that it took."""
        began = time.monotonic()
        wait_for(lambda: self.process.poll() is not None or self.health() == code, self.log.read_text, 500)
        assert self.process.poll() is None, self.log.read_text()
        self.descendants |= {*self.process.children(recursive=True)}
        return time.monotonic() - began

    def models(self):
        [triton] = [child for child in self.process.children() if child.name() == "tritonserver"]
        return processes(triton)

    def assert_nothing_is_left(self):
        def left():
            return [each for each in self.descendants if each.is_running() and each.status() != "zombie"]

        wait_for(lambda: not left(), left)
        assert not list(Path("/dev/shm").glob(f"omnitriton_{self.process.pid}_*"))


@contextmanager
def launched(folder, *arguments, **environment):
    launch = Launch(folder, *arguments, **environment)
    try:
        with launch.client:
            launch.wait_for_health(503)
            launch.wait_for_health(200)
            yield launch
    finally:
        if launch.process.poll() is None:
            launch.process.terminate()
            launch.process.wait(120)


def processes(triton):
    return Server(triton, "", Path()).models()


def metric(server, name, **labels):
    """The sum of the samples on Triton's port that have these labels."""
    with urllib.request.urlopen(f"http://127.0.0.1:{server.port + 2}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = [each for family in families for each in family.samples if each.name == f"omnitriton_{name}"]
    return sum(each.value for each in samples if labels.items() <= each.labels.items())


@contextmanager
def memory_capped(server, room=1 << 30):
    """No model's process can take more than this beyond what it has."""
    models = server.models() if isinstance(server, Launch) else processes(server.process)
    before = {process: process.rlimit(psutil.RLIMIT_DATA) for process in models.values()}
    for process, (_, hard) in before.items():
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + room, hard))
    try:
        yield
    finally:
        for process, limit in before.items():
            process.rlimit(psutil.RLIMIT_DATA, limit)
