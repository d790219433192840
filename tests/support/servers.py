"""The real server, and what tests ask of it."""

import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tritonclient.grpc

from omnitriton.backends.transport.envelopes import Assembler, pack
from omnitriton.client import Client
from omnitriton.launch.server import COMPLETE, free_port, run_triton
from omnitriton.protocol.messages import Done, Envelope, Failed, Open, decode_envelope, encode
from tools.local_chain import Trace

ROOT = Path(__file__).parents[2]
OMNITRITON = str(Path(sys.executable).with_name("omnitriton"))


class Running:
    def __init__(self, process, port, prefix=""):
        self.process = process
        self.port = port
        self.prefix = prefix
        self.url = f"127.0.0.1:{port + 1}"
        self.http = f"127.0.0.1:{port}"
        self.client = Client(self.url, prefix=prefix)

    def wait_until_idle(self):
        """Fails unless every stage lets go of every stream and every page."""

        def held():
            stages = self.client.status()["stages"]
            keys = ("streams", "running", "waiting", "cache_tokens_used")
            return {(name, key): stage[key] for name, stage in stages.items() for key in keys if stage.get(key)}

        wait_for(lambda: not held(), held)

    def command(self, *arguments, **options):
        line = [OMNITRITON, *map(str, arguments), "--url", self.url, "--prefix", self.prefix]
        return subprocess.run(line, capture_output=True, text=True, timeout=300, **options)

    def envelope(self, stage, payload):
        tensor = tritonclient.grpc.InferInput("in", [len(payload)], "UINT8")
        with tritonclient.grpc.InferenceServerClient(self.url) as client:
            result = client.infer(self.prefix + stage, [tensor.set_data_from_numpy(np.frombuffer(payload, np.uint8))])
        return decode_envelope(result.as_numpy("out").tobytes())

    def trace(self, opening, stages):
        """Carries a stream between the server's stages, as a front would, to see what they send each other."""
        owner = f"test {time.monotonic()}"
        trace = Trace()
        assembler = Assembler()
        inboxes = defaultdict(list)
        open_stages = {stages[0]}
        inboxes[stages[0]] = pack("front", stages[0], owner, opening)
        while open_stages:
            for stage in [stage for stage in stages if stage in open_stages]:
                for message in self.envelope(stage, encode(Envelope(owner, stage, inboxes.pop(stage, [])))).messages:
                    inboxes[message.to].append(message)
                    if body := assembler.add(message):
                        trace.sent.append((message.source, message.to, body))
                        open_stages |= {message.to} & set(stages) if isinstance(body, Open) else set()
                        open_stages -= {stage} if isinstance(body, Done | Failed) else set()
        return trace


def infer(server, model, protocol=tritonclient.grpc, options=None, **inputs):
    tensors = []
    for name, value in inputs.items():
        data = value if isinstance(value, bytes) else (value if isinstance(value, str) else json.dumps(value)).encode()
        tensors.append(protocol.InferInput(name, [1], "BYTES").set_data_from_numpy(np.array([data], object)))
    with protocol.InferenceServerClient(server.url if protocol is tritonclient.grpc else server.http) as client:
        return client.infer(model, tensors, request_id="the same for all", **options or {})


def system_prompt_tokens(server):
    """That a spoken chat has, and a written one lacks."""
    brief = {"max_tokens": 1, "talker": {"max_tokens": 1}}
    spoken, written = (server.client.chat("Hi", modalities=[kind], **brief).result() for kind in ("audio", "text"))
    return spoken.num_input_tokens - written.num_input_tokens


def wait_for(condition, explain=lambda: "timed out", seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.05)


@contextmanager
def triton(models, prefix="", flags=()):
    port = free_port()
    with run_triton(models, "127.0.0.1", port, more=flags) as server:
        running = Running(server.process, port, prefix)
        with running.client:
            wait_for(lambda: server.process.poll() is not None or _answers(running.client), seconds=400)
            assert server.process.poll() is None, "tritonserver stopped"
            yield running
        server.kill()  # an orderly stop can take 10 s


@contextmanager
def built(models, *arguments, **settings):
    """A server on what `omnitriton build` writes."""
    environment = os.environ | {f"OMNITRITON_{key.upper()}": str(value) for key, value in settings.items()}
    subprocess.run([OMNITRITON, "build", *arguments, "-o", models], check=True, env=environment)
    with triton(models, flags=[COMPLETE]) as running:
        yield running


def _answers(client):
    try:
        return client.status()["healthy"]
    except Exception:
        return False
