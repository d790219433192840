"""What a front refuses for its size, before any stage sees it. Each error names the setting."""

import io
import re
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from omnitriton.errors import RequestError
from omnitriton.messages import Attachment
from omnitriton.settings import Limits

ESCAPE = re.compile(rb"\\.", re.DOTALL)
NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
DEEPER = np.zeros(256, np.int8)
DEEPER[list(b"[{")], DEEPER[list(b"]}")] = 1, -1


def check(field: str, amount: int, unit: str, limits: Limits, key: str) -> None:
    if amount > (limit := getattr(limits, key)):
        raise RequestError(field, f"it has {amount} {unit}, and the limit is {limit} ({key})")


def check_nesting(field: str, json: str, limits: Limits) -> None:
    """Without parsing it, since parsers and chat templates recurse."""
    if json.count("[") + json.count("{") > limits.max_json_depth:
        marks = np.frombuffer(ESCAPE.sub(b"", json.encode()).translate(None, NOT_STRUCTURE), np.uint8)
        outside_strings = marks[~np.logical_xor.accumulate(marks == ord('"'))]
        depth = DEEPER[outside_strings].cumsum(dtype=np.int32).max(initial=0)
        check(field, int(depth), "levels of nesting", limits, "max_json_depth")


def bounded(files: list[Attachment], limits: Limits) -> list[Attachment]:
    """A request's files, with the limits that only decoding can test. Its pictures' headers are read here."""
    if files:
        check("request", len(files), "files", limits, "max_media_files")
    total = 0
    for file in files:
        total += _pixels(file) if file.kind == "image" else 0
        check(file.field, total, "pixels, counting any pictures before it", limits, "max_input_pixels")
    return [replace(file, max_seconds=limits.max_media_seconds, max_pixels=limits.max_input_pixels) for file in files]


def _pixels(file: Attachment) -> int:
    from omnitriton.media import open_picture

    with suppress(Exception):  # whoever decodes it says what is wrong with it
        width, height = open_picture(io.BytesIO(file.data)).size
        return width * height
    return 0
