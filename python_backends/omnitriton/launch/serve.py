"""`omnitriton serve` and `omnitriton gateway`."""

import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from fastapi import FastAPI

from omnitriton.families import registry
from omnitriton.gateway.app import create_app
from omnitriton.gateway.server import run_gateway
from omnitriton.launch import checks, placement
from omnitriton.launch.server import grpc_url, listen
from omnitriton.launch.supervisor import Supervisor
from omnitriton.protocol import proxies
from omnitriton.protocol.settings import Settings
from omnitriton.protocol.topology import CHAIN_OF

Say = Callable[[str], None]


class GatewayOptions(NamedTuple):
    """The gateway's address and guards."""

    host: str
    port: int
    api_key: str | None
    media_domains: Sequence[str]
    max_body_mb: int
    origins: Sequence[str] = ()
    max_streams_per_client: int | None = None

    @contextmanager
    def open(self, triton_urls: Sequence[str], prefix: str = "", grace: float = 5) -> Iterator[FastAPI]:
        app = create_app(
            triton_urls,
            api_key=self.api_key,
            allowed_media_domains=self.media_domains,
            prefix=prefix,
            max_body_bytes=self.max_body_mb << 20,
            allowed_origins=self.origins,
            max_streams_per_client=self.max_streams_per_client,
        )
        with listen(self.host, self.port) as listener, run_gateway(app, listener, grace):
            yield app


def gateway(triton_urls: Sequence[str], prefix: str, options: GatewayOptions, drain_seconds: float, say: Say) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with options.open(triton_urls, prefix, drain_seconds) as app:
        app.state.warm = True
        say(f"Gateway on {options.host}, port {options.port}, for {', '.join(triton_urls)}")
        while True:
            signal.pause()


class _Owner:
    """The gateway and the terminal, as the supervisor sees them."""

    def __init__(self, app: FastAPI, say: Say, addresses: list[str], since: float) -> None:
        self._say = say
        self._app = app
        self._addresses = addresses
        self._since = since

    def say(self, text: str) -> None:
        self._say(text)

    def ready(self) -> None:
        self._app.state.warm = True
        self._app.state.trouble = None
        self.say("\n".join([f"Ready in {time.monotonic() - self._since:.0f} s", *self._addresses]))

    def unready(self, cause: str | None) -> None:
        self._app.state.trouble = cause and f"the server is restarting. {cause}"
        self._app.state.warm = False
        self._since = time.monotonic()

    def busy(self) -> bool:
        return self._app.state.triton.streams > 0


def serve(
    settings: Settings, options: GatewayOptions, triton_port: int, drain_seconds: float, say: Say, place: bool
) -> None:
    started = time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    for port in (options.port, *range(triton_port, triton_port + 3)):
        listen(options.host, port).close()
    proxies.exempt(options.host)
    checks.check(settings)
    if place:
        settings = placement.placed(settings)
    placement.check_cards(settings)
    for chain in CHAIN_OF.values():
        family = registry.family_of(chain.stages[0], settings)
        family.download()
        capabilities = family.capabilities
        if capabilities.model:
            say(f"Loading {capabilities.model} ({capabilities.family}{', random weights' * settings.dummy})")
    for line in placement.describe(settings):
        say(line)
    addresses = [
        f"  Triton   HTTP {triton_port}, gRPC {triton_port + 1}, metrics {triton_port + 2}, on {options.host}",
        f"  Gateway  http://{options.host}:{options.port}",
    ]
    with options.open([grpc_url(options.host, triton_port)]) as app:
        Supervisor(settings, options.host, triton_port, drain_seconds, _Owner(app, say, addresses, started)).run()
