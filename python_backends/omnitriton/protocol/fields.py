"""The two encodings that request fields come in: JSON, and files that may be base64."""

import base64
import binascii
import re
from typing import Any

import msgspec

from omnitriton.protocol.errors import RequestError

DATA_URL = re.compile(rb"data:[^,]{0,200};base64,")


def parse_json(field: str, text: str, shape: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=shape)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(field, str(error)) from None


def file_bytes(value: bytes) -> bytes:
    """A file, given as its bytes, their base64 or a data URL. No media file is itself valid base64."""
    if not value.isascii():
        return value
    encoded = value[match.end() :] if (match := DATA_URL.match(value)) else value
    try:
        return base64.b64decode(b"".join(encoded.split()), validate=True)
    except binascii.Error:
        return value
