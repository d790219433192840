"""What a front refuses for its size, before any stage sees it. Each error names the setting."""

import re
from collections.abc import Mapping
from contextlib import suppress

import msgspec
import numpy as np
from msgspec.structs import replace

from omnitriton.protocol.counts import TOO_MANY_VALUES, has_too_many_values
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.lazy import lazy
from omnitriton.protocol.messages import Attachment
from omnitriton.protocol.parameters import LARGEST_SCHEMA, JsonSchema, Parameters
from omnitriton.protocol.settings import Limits

open_picture = lazy("omnitriton.media.image:open_picture")

ESCAPE = re.compile(rb"\\.", re.DOTALL)
NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
DEEPER = np.zeros(256, np.int8)
DEEPER[list(b"[{")] = 1
DEEPER[list(b"]}")] = -1


def check(field: str, amount: int, unit: str, limits: Limits, key: str) -> None:
    if amount > (limit := getattr(limits, key)):
        raise RequestError(field, f"it has {amount} {unit}, and the limit is {limit} ({key})")


def check_values(field: str, json: str) -> None:
    if has_too_many_values(json):
        raise RequestError(field, TOO_MANY_VALUES)


def check_files(count: int, limits: Limits) -> None:
    check("request", count, "files", limits, "max_media_files")


def check_nesting(field: str, json: str, limits: Limits) -> None:
    """Without parsing it, since parsers and chat templates recurse."""
    if json.count("[") + json.count("{") > limits.max_json_depth:
        marks = np.frombuffer(ESCAPE.sub(b"", json.encode()).translate(None, NOT_STRUCTURE), np.uint8)
        outside_strings = marks[~np.logical_xor.accumulate(marks == ord('"'))]
        depth = DEEPER[outside_strings].cumsum(dtype=np.int32).max(initial=0)
        check(field, int(depth), "levels of nesting", limits, "max_json_depth")


def check_schema(parameters: Parameters) -> None:
    field = "sampling_parameters.response_format"
    if not isinstance(parameters.response_format, JsonSchema):
        return
    schema = parameters.response_format.json_schema.schema
    if (size := len(msgspec.json.encode(schema))) > LARGEST_SCHEMA:
        raise RequestError(field, f"the schema has {size} bytes, and the limit is {LARGEST_SCHEMA}")
    try:
        msgspec.msgpack.encode(schema)
    except OverflowError:
        raise RequestError(field, "the schema has an integer of more than 64 bits") from None


def bounded(
    files: list[Attachment], limits: Limits, known_pixels: Mapping[bytes, int] | None = None
) -> list[Attachment]:
    """A request's files, with the limits that only decoding can test. Its pictures' headers are read here.

    `known_pixels` are of files that were left out, by digest.
    """
    if files:
        check_files(len(files), limits)
    total = 0
    for file in files:
        total += (known_pixels or {}).get(file.digest) or pixels(file)
        check(file.field, total, "pixels, counting any pictures before it", limits, "max_input_pixels")
    return [replace(file, max_seconds=limits.max_media_seconds, max_pixels=limits.max_input_pixels) for file in files]


def pixels(file: Attachment) -> int:
    if file.kind != "image":
        return 0
    with suppress(RequestError):  # whoever decodes it says what is wrong with it
        width, height = open_picture(file).size
        return width * height
    return 0
