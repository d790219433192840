"""`omnitriton serve` and `omnitriton gateway`."""

import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from fastapi import FastAPI

from omnitriton import lines
from omnitriton.errors import SetupError
from omnitriton.gateway.app import create_app
from omnitriton.gateway.server import run_gateway
from omnitriton.launch.server import listen, run_model
from omnitriton.settings import Settings
from omnitriton.topology import LINES

Say = Callable[[str], None]


class Door(NamedTuple):
    """The gateway's address and guards."""

    host: str
    port: int
    api_key: str | None
    media_domains: Sequence[str]
    max_body_mb: int

    @contextmanager
    def open(self, triton_urls: Sequence[str], prefix: str = "") -> Iterator[FastAPI]:
        app = create_app(
            triton_urls,
            api_key=self.api_key,
            allowed_media_domains=self.media_domains,
            prefix=prefix,
            max_body_bytes=self.max_body_mb << 20,
        )
        with listen(self.host, self.port) as listener, run_gateway(app, listener):
            yield app


def gateway(triton_urls: Sequence[str], prefix: str, door: Door, say: Say) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with door.open(triton_urls, prefix) as app:
        app.state.warm = True
        say(f"Gateway on {door.host}, port {door.port}, for {', '.join(triton_urls)}")
        while True:
            signal.pause()


def serve(settings: Settings, door: Door, triton_port: int, say: Say) -> None:
    started = time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    listen(door.host, door.port).close()
    for chain in LINES.values():
        (family := lines.family_of(chain.stages[0], settings)).download()
        if (able := family.capabilities).model:
            say(f"Loading {able.model} ({able.family}{', random weights' * settings.dummy})")
    with run_model(settings, door.host, triton_port) as triton, door.open([triton.url]) as app:
        triton.wait_until_ready()
        app.state.warm = True
        say(f"Ready in {time.monotonic() - started:.0f} s")
        say(f"  Triton   HTTP {triton_port}, gRPC {triton_port + 1}, metrics {triton_port + 2}, on {door.host}")
        say(f"  Gateway  http://{door.host}:{door.port}")
        raise SetupError(f"tritonserver stopped with status {triton.process.wait()}")
