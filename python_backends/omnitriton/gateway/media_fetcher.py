"""Media that a request names by URL. Nothing is fetched but from the hosts that the operator allows."""

import asyncio
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from omnitriton.gateway.errors import bad
from omnitriton.gateway.serialization import b64
from omnitriton.protocol.counts import MOST_ENTRIES
from omnitriton.protocol.lazy import lazy

httpx = lazy("httpx")


FETCH_TIMEOUT = 30  # seconds for one file
REDIRECTS = 5


class Fetcher:
    """Counts one request's fetched bytes, since they all share the limit on a body's size. The gateway's event loop
    runs it.
    """

    def __init__(self, domains: Sequence[str], limit: int) -> None:
        self._domains = domains
        self._limit = limit
        self._fetched = 0
        self._urls = 0

    async def file(self, reference: str | bytes, field: str) -> bytes:
        """What Triton takes for a file. Base64 and data URLs are left for it to decode."""
        if isinstance(reference, bytes):
            return reference
        if not _is_url(reference):
            return reference.encode()
        self._urls += 1
        if self._urls > MOST_ENTRIES:
            raise bad(field, f"the request names too many URLs: the limit is {MOST_ENTRIES}")
        try:
            async with asyncio.timeout(FETCH_TIMEOUT):
                return await self._download(reference, field)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, OverflowError, asyncio.TimeoutError) as error:
            raise bad(field, f"the URL could not be fetched ({type(error).__name__})") from None

    async def data_url(self, reference: str, field: str) -> str:
        return "data:;base64," + b64(await self.file(reference, field)) if _is_url(reference) else reference

    async def _download(self, reference: str, field: str) -> bytes:
        url = httpx.URL(reference)
        self._check(url, field)
        # Making a client reads the system's certificates, which would hold up every stream.
        async with await asyncio.to_thread(httpx.AsyncClient, timeout=None) as client:
            for _ in range(REDIRECTS + 1):
                async with client.stream("GET", url, headers={"accept-encoding": "identity"}) as response:
                    if not response.next_request:
                        return await self._content(response, field)
                    url = response.next_request.url
                    self._check(url, field)
        raise bad(field, f"the URL redirects more than {REDIRECTS} times")

    def _check(self, url: Any, field: str) -> None:
        if url.scheme not in ("http", "https"):
            raise bad(field, "expected a base64 data URL, or an http or https one")
        if not any(fnmatchcase(url.host, domain.lower()) for domain in self._domains):
            raise bad(field, f"this server may not fetch from {url.host[:80]!r}: send the file as a base64 data URL")

    async def _content(self, response: Any, field: str) -> bytes:
        if response.status_code != 200:
            raise bad(field, f"the URL answered {response.status_code}")
        pieces = []
        async for piece in response.aiter_raw():  # raw, so that a small answer cannot inflate
            pieces.append(piece)
            self._fetched += len(piece)
            if self._fetched > self._limit:
                raise bad(field, f"the request's files are too large: the limit is {self._limit} bytes")
        if not pieces:
            raise bad(field, "the URL holds an empty file")
        return b"".join(pieces)


def _is_url(reference: str) -> bool:
    """Base64 has no colon."""
    return ":" in reference[:32] and not reference.startswith("data:")
