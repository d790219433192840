"""`omnitriton serve` and `omnitriton gateway`."""

import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from fastapi import FastAPI

from omnitriton import lines
from omnitriton.gateway.app import create_app
from omnitriton.gateway.server import run_gateway
from omnitriton.launch import placement
from omnitriton.launch.server import grpc_url, listen
from omnitriton.launch.supervisor import Supervisor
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
    def open(self, triton_urls: Sequence[str], prefix: str = "", grace: float = 5) -> Iterator[FastAPI]:
        app = create_app(
            triton_urls,
            api_key=self.api_key,
            allowed_media_domains=self.media_domains,
            prefix=prefix,
            max_body_bytes=self.max_body_mb << 20,
        )
        with listen(self.host, self.port) as listener, run_gateway(app, listener, grace):
            yield app


def gateway(triton_urls: Sequence[str], prefix: str, door: Door, drain_seconds: float, say: Say) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with door.open(triton_urls, prefix, drain_seconds) as app:
        app.state.warm = True
        say(f"Gateway on {door.host}, port {door.port}, for {', '.join(triton_urls)}")
        while True:
            signal.pause()


class _Owner:
    """The gateway and the terminal, as the supervisor sees them."""

    def __init__(self, app: FastAPI, say: Say, addresses: list[str], since: float) -> None:
        self._say, self._app, self._addresses, self._since = say, app, addresses, since

    def say(self, text: str) -> None:
        self._say(text)

    def ready(self) -> None:
        self._app.state.warm = True
        self.say("\n".join([f"Ready in {time.monotonic() - self._since:.0f} s", *self._addresses]))

    def unready(self) -> None:
        self._app.state.warm, self._since = False, time.monotonic()

    def busy(self) -> bool:
        return self._app.state.tritons.streams > 0


def serve(settings: Settings, door: Door, triton_port: int, drain_seconds: float, say: Say, place: bool) -> None:
    started = time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    for port in (door.port, *range(triton_port, triton_port + 3)):
        listen(door.host, port).close()
    for chain in LINES.values():
        (family := lines.family_of(chain.stages[0], settings)).download()
        if (able := family.capabilities).model:
            say(f"Loading {able.model} ({able.family}{', random weights' * settings.dummy})")
    for line in placement.describe(settings := placement.placed(settings) if place else settings):
        say(line)
    addresses = [
        f"  Triton   HTTP {triton_port}, gRPC {triton_port + 1}, metrics {triton_port + 2}, on {door.host}",
        f"  Gateway  http://{door.host}:{door.port}",
    ]
    with door.open([grpc_url(door.host, triton_port)]) as app:
        Supervisor(settings, door.host, triton_port, drain_seconds, _Owner(app, say, addresses, started)).run()
