"""Keys that open realtime sessions for a few minutes, so that a browser never holds the server's own."""

import base64
import hashlib
import hmac
import secrets
import time
import zlib
from typing import Any

import pydantic_core

from omnitriton.gateway.errors import ApiError
from omnitriton.gateway.store import Store

PREFIX = "ek_"
LONGEST_INLINE = 2000  # bytes of packed settings. Proxies and WebSocket libraries limit a header to 4 or 8 kB
KEPT_BYTES = 64 * 2**20


class ClientSecrets:
    """A secret is its expiry and its session's settings, signed, so any gateway with the same API key takes it.

    Settings too large for a header stay in this one's store. The gateway's event loop runs it.
    """

    def __init__(self, api_key: str | None) -> None:
        self._key = secrets.token_bytes(32)
        if api_key:  # slowly, so that a secret is of little use in guessing the key
            self._key = hashlib.scrypt(api_key.encode(), salt=b"omnitriton client secrets", n=2**14, r=8, p=1)
        self._large: Store[bytes] = Store(KEPT_BYTES)

    def issue(self, settings: dict[str, Any], expires_at: int) -> str:
        name = secrets.token_hex(12)
        packed = zlib.compress(pydantic_core.to_json(settings))
        if len(packed) > LONGEST_INLINE:
            self._large.put(name, packed, len(packed))
            packed = b""
        signed = f"{PREFIX}{expires_at}.{name}.{base64.urlsafe_b64encode(packed).decode().rstrip('=')}"
        return f"{signed}.{self._signature(signed)}"

    def redeem(self, secret: str) -> dict[str, Any] | None:
        """Its settings, or None if it is not one of ours."""
        signed, _, signature = secret.rpartition(".")
        if not (secret.isascii() and hmac.compare_digest(signature, self._signature(signed))):
            return None
        expires_at, name, inline = signed.removeprefix(PREFIX).split(".")
        if time.time() > int(expires_at):
            raise ApiError(401, "this client secret has expired")
        if not (packed := base64.urlsafe_b64decode(inline + "==") or self._large.get(name)):
            raise ApiError(401, "this client secret's settings are large, and this gateway does not hold them")
        return pydantic_core.from_json(zlib.decompress(packed))

    def _signature(self, text: str) -> str:
        return hmac.new(self._key, text.encode(), "sha256").hexdigest()
