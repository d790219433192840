"""The Triton servers behind the gateway: which there are, their health and their load. All hold the same models."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from omnitriton.gateway.errors import ApiError
from omnitriton.gateway.metrics import Metrics
from omnitriton.sdk import AsyncClient, OmnitritonError, wire
from omnitriton.sdk.results import Unreachable

POLL_EVERY = 1.0  # seconds
PROBE_TIMEOUT = 5.0  # seconds
SLOW_PROBE = 1.0  # seconds, after which Triton itself is asked whether it lives
EVERY_ADDRESS = "dns+"  # before a name that stands for several servers


@dataclass(eq=False)
class Server:
    url: str
    client: AsyncClient
    error: str | None = "it has not answered yet"
    listed: bool = True  # one whose address has gone takes no new streams, and finishes its open ones
    streams: int = 0
    others: int = 0  # streams that did not come through this gateway
    chosen: float = 0.0  # when last, so that equally loaded servers take turns
    probe: asyncio.Task[str | None] | None = None
    frozen: bool = False  # its connection is open, and not even Triton's own threads answer
    _cancels: set[Callable[[], object]] = field(default_factory=set)  # one for each open call

    @contextmanager
    def unless_frozen(self, cancel: Callable[[], object]) -> Iterator[None]:
        """Around a call, which `cancel` ends. If the server is or becomes frozen, it is `Unreachable`."""
        if self.frozen:
            cancel()
            raise self._unreachable()
        self._cancels.add(cancel)
        try:
            yield
        except asyncio.CancelledError:
            if cancel in self._cancels:  # the caller's own
                raise
            raise self._unreachable() from None
        finally:
            self._cancels.discard(cancel)

    def set_frozen(self, frozen: bool) -> None:
        self.frozen = frozen
        while frozen and self._cancels:
            self._cancels.pop()()

    def _unreachable(self) -> Unreachable:
        return Unreachable(f"the server at {self.url} has stopped answering")


class LoadBalancer:
    """Owns a gRPC client for each Triton server, and the task that polls their health. The gateway's event loop runs
    it.
    """

    def __init__(self, urls: Sequence[str], prefix: str, metrics: Metrics) -> None:
        self._prefix = prefix
        self._metrics = metrics
        self._addresses = {url: [] if url.startswith(EVERY_ADDRESS) else [url] for url in urls}
        self._servers: dict[str, Server] = {}
        self.status: dict[str, Any] = {}  # the latest healthy one

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        await self._refresh()
        watcher = asyncio.create_task(self._watch())
        try:
            yield
        finally:
            watcher.cancel()
            await asyncio.gather(*(server.client.close() for server in self._servers.values()))

    def ranked(self) -> list[Server]:
        """The least loaded first. An unhealthy one comes last, and is still tried: it may be back by now."""
        if not (listed := [server for server in self._servers.values() if server.listed]):
            raise ApiError(503, f"there is no server at {', '.join(self._addresses)}")
        return sorted(listed, key=lambda server: (bool(server.error), server.streams + server.others, server.chosen))

    async def health_error(self) -> str | None:
        """Asks afresh, and gives None as soon as one server is healthy."""
        try:
            probes = [asyncio.shield(self._probe(server)) for server in self.ranked()]
        except ApiError as none:
            return none.detail
        for probe in asyncio.as_completed(probes):
            if not (error := await probe):
                break
        return error

    @contextmanager
    def using(self, server: Server) -> Iterator[None]:
        gauge = self._metrics.open.labels(server.url)
        server.streams += 1
        server.chosen = time.monotonic()
        gauge.inc()
        try:
            yield
        finally:
            server.streams -= 1
            gauge.dec()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(POLL_EVERY)
            await self._refresh()

    async def _refresh(self) -> None:
        for name in self._addresses:
            if name.startswith(EVERY_ADDRESS):
                with suppress(OSError):  # servers outlast a failure of DNS
                    self._addresses[name] = await _resolve(name.removeprefix(EVERY_ADDRESS))
        listed = [url for urls in self._addresses.values() for url in urls]
        for url in listed:
            if url not in self._servers:
                self._servers[url] = Server(url, AsyncClient(url, prefix=self._prefix))
        for server in list(self._servers.values()):
            server.listed = server.url in listed
            if server.listed:
                self._probe(server)
            elif not server.streams and (not server.probe or server.probe.done()):
                del self._servers[server.url]
                self._metrics.forget(server.url)
                await server.client.close()

    def _probe(self, server: Server) -> asyncio.Task[str | None]:
        """One at a time, however often `/health` is asked."""
        if not server.probe or server.probe.done():
            server.probe = asyncio.create_task(self._check_health(server))
        return server.probe

    async def _check_health(self, server: Server) -> str | None:
        own = server.streams
        asking = asyncio.create_task(_status(server))
        answered, _ = await asyncio.wait([asking], timeout=SLOW_PROBE)
        server.set_frozen(not answered and await _is_frozen(server.url))
        status = await asking
        server.error = None if status["healthy"] else status["error"]
        if status["healthy"]:
            held = max(stage["streams"] for stage in status["stages"].values())
            self.status = status
            server.others = max(held - max(own, server.streams), 0)
        self._metrics.up.labels(server.url).set(status["healthy"])
        return server.error


async def _status(server: Server) -> dict[str, Any]:
    try:
        async with asyncio.timeout(PROBE_TIMEOUT):
            return await server.client.status()
    except (OmnitritonError, asyncio.TimeoutError) as error:
        return {"healthy": False, "error": str(error) or f"{server.url} did not answer in {PROBE_TIMEOUT:g} s"}


async def _is_frozen(url: str) -> bool:
    """Load alone can delay `status`, and must not cost open streams. This question passes no model."""
    async with grpc.aio.insecure_channel(url, wire.CHANNEL_OPTIONS) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        call = stub.ServerLive(service_pb2.ServerLiveRequest(), timeout=PROBE_TIMEOUT - SLOW_PROBE)
        return await call.code() == grpc.StatusCode.DEADLINE_EXCEEDED


async def _resolve(address: str) -> list[str]:
    name, _, port = address.rpartition(":")
    found = await asyncio.get_running_loop().getaddrinfo(name, port, type=socket.SOCK_STREAM)
    return [f"[{host}]:{port}" if family == socket.AF_INET6 else f"{host}:{port}" for family, *_, (host, *_) in found]
