"""Where a benchmark sends its requests, and which of the two ways leads there."""

from contextlib import AbstractAsyncContextManager
from typing import NamedTuple

from omnitriton.bench import grpc_client
from omnitriton.bench.request import Caller
from omnitriton.protocol.lazy import lazy

http_client = lazy("omnitriton.bench.http_client")  # the SDK alone has no aiohttp


class Target(NamedTuple):
    url: str  # Triton's gRPC address, or the gateway's http:// or https:// one
    prefix: str = ""
    api_key: str | None = None
    timeout: float | None = None  # seconds for a whole reply

    @property
    def is_gateway(self) -> bool:
        return self.url.startswith(("http://", "https://"))


def connect(target: Target) -> AbstractAsyncContextManager[Caller]:
    if not target.is_gateway:
        return grpc_client.connect(target.url, target.prefix, target.timeout)
    return http_client.connect(target.url, target.api_key, target.timeout)
