"""Which web pages may call the gateway. A browser sends any page's form or WebSocket, and says whose it is."""

import re
from collections.abc import Sequence

from starlette.datastructures import Headers

from omnitriton.protocol.errors import SetupError

ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s*?#@]+")
LOOPBACK = re.compile(r"(([\w-]+\.)*localhost|127(\.\d+){3}|\[::1\])(:\d+)?")
DEFAULT_PORT = re.compile(r"^(http://.+):80$|^(https://.+):443$")


def as_sent(origins: Sequence[str]) -> list[str]:
    """The operator's origins, as a browser writes them."""
    written = [DEFAULT_PORT.sub(r"\1\2", origin.lower().removesuffix("/")) for origin in origins]
    for origin in written:
        if not ORIGIN.fullmatch(origin):
            raise SetupError(f"{origin!r} is not an origin: write it as https://app.example.com, or * for any")
    return written


def is_trusted(headers: Headers, allowed: Sequence[str]) -> bool:
    origin = headers.get("origin", "").lower()
    if not origin or origin in allowed or "*" in allowed:
        return True
    host = origin.partition("://")[2]
    # A proxy may have changed `Host`. Another site's page can set neither of the other two headers.
    own = [headers[name].lower() for name in ("host", "x-forwarded-host") if headers.get(name)]
    return host in own or headers.get("sec-fetch-site") == "same-origin" or bool(LOOPBACK.fullmatch(host))
