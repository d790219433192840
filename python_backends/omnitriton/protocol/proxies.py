"""gRPC sends even a loopback address to the proxy in `https_proxy`, whose own loopback that would then be."""

import os
import re

LOOPBACK = re.compile(r"(\w+:/*)?(localhost|127(\.\d+){3}|0\.0\.0\.0|\[::1?\])(:\d+)?", re.IGNORECASE)


def proxy_options(url: str) -> list[tuple[str, int]]:
    """For a channel to this address."""
    return [("grpc.enable_http_proxy", 0)] if LOOPBACK.fullmatch(url) else []


def exempt(host: str) -> None:
    """No channel of this process or its children goes through a proxy to `host`, or to loopback."""
    given = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")  # noqa: SIM112 gRPC reads no upper case
    os.environ["no_grpc_proxy"] = ",".join(filter(None, [given, host, "localhost", "127.0.0.1", "::1"]))  # noqa: SIM112
