"""The SDK's arguments and results to and from Triton's gRPC messages."""

import base64
import json
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import grpc
import msgspec
import numpy as np
from tritonclient.grpc import service_pb2
from tritonclient.utils import deserialize_bytes_tensor, triton_to_np_dtype

from omnitriton.protocol.parameters import BACKGROUND
from omnitriton.protocol.spans import TraceContext
from omnitriton.protocol.transcripts import Segment
from omnitriton.sdk.results import Chunk, OmnitritonError, Unreachable

CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),  # the default leaves a restarted server unused for up to two minutes
    # Triton allows a ping every five minutes. The timeout also covers any data that a lost machine never acknowledges.
    ("grpc.keepalive_time_ms", 600_000),
    ("grpc.keepalive_timeout_ms", 20_000),
]

RAW_INPUT_TAG = b"\x3a"  # opens one of ModelInferRequest's raw_input_contents: field 7, with a length

File = bytes | str | os.PathLike[str]  # its content, or its path
Files = File | Sequence[File]

REQUEST_ID = ContextVar("request_id", default="")  # the gateway sets it for all that one of its requests sends
TRACE: ContextVar[TraceContext | None] = ContextVar("trace", default=None)  # likewise
IN_BACKGROUND = ContextVar("in_background", default=False)  # and this for one stream


def read(file: File | None) -> bytes | None:
    return file if file is None or isinstance(file, bytes) else Path(file).read_bytes()


def read_each(files: Files | None) -> list[bytes | None]:
    listed: Any = files if isinstance(files, list | tuple) else [files] if files else []
    return [read(file) for file in listed]


def to_json(value: Any) -> bytes:
    """msgspec is ten times as fast on a conversation's media, but refuses some things that `json` takes."""
    try:
        return msgspec.json.encode(value)
    except (TypeError, UnicodeEncodeError):
        return json.dumps(value).encode()


def request(model: str, inputs: Mapping[str, Any]) -> Any:
    """Each input is text, bytes, a list of either, or None to leave it out."""
    message = service_pb2.ModelInferRequest(model_name=model, id=REQUEST_ID.get())
    for name, value in (TRACE.get() or {}).items():
        message.parameters[name].string_param = value
    if IN_BACKGROUND.get():
        message.parameters[BACKGROUND].bool_param = True
    message.raw_input_contents.extend(b"".join(pieces) for pieces in _declare(message, inputs))
    return message


def serialised_request(model: str, inputs: Mapping[str, Any]) -> bytes:
    """The bytes of `request`'s message. Each input is copied once, where protobuf would copy it four times."""
    message = request(model, {})
    contents = []
    for pieces in _declare(message, inputs):
        contents += [RAW_INPUT_TAG, _varint(sum(map(len, pieces))), *pieces]
    return b"".join([message.SerializeToString(), *contents])


def _declare(message: Any, inputs: Mapping[str, Any]) -> list[list[bytes]]:
    """Names the inputs in `message`, and gives the pieces of each one's content."""
    contents = []
    for name, given in inputs.items():
        if given is None or given == []:
            continue
        values = given if isinstance(given, list) else [given]
        message.inputs.add(name=name, datatype="BYTES", shape=[len(values)])
        pieces = []
        for value in values:
            data = value.encode() if isinstance(value, str) else value
            pieces += [struct.pack("<I", len(data)), data]
        contents.append(pieces)
    return contents


def _varint(number: int) -> bytes:
    """Seven bits a byte, lowest first. The top bit says that more follow."""
    digits = bytearray()
    while number >= 0x80:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)


def in_sequence(message: Any, sequence: int, start: bool = False, end: bool = False) -> Any:
    message.parameters["sequence_id"].int64_param = sequence
    message.parameters["sequence_start"].bool_param = start
    message.parameters["sequence_end"].bool_param = end
    return message


def outputs(response: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for tensor, raw in zip(response.outputs, response.raw_output_contents, strict=True):
        if tensor.name in ("image_output", "video_output"):
            found[tensor.name] = [base64.b64decode(file) for file in deserialize_bytes_tensor(raw)]
        elif tensor.datatype == "BYTES":
            found[tensor.name] = raw[4:].decode()
        else:
            found[tensor.name] = np.frombuffer(raw, triton_to_np_dtype(tensor.datatype))
    return found


def chunk(response: Any, sample_rate: int) -> Chunk:
    if response.error_message:
        raise OmnitritonError(response.error_message)
    found = outputs(response.infer_response)
    return Chunk(
        found.get("text_output", ""),
        found.get("audio_output", np.empty(0, np.int16)),
        json.loads(found["tool_calls"]) if "tool_calls" in found else [],
        found.get("finish_reason"),
        int(found.get("num_input_tokens", [0])[0]),
        int(found.get("num_output_tokens", [0])[0]),
        float(found["progress"][0]) if "progress" in found else None,
        found.get("image_output", []),
        found.get("video_output", [b""])[0],
        segments=msgspec.json.decode(found["segments"], type=list[Segment]) if "segments" in found else [],
        language=found.get("detected_language") or None,
        duration=float(found["duration"][0]) if "duration" in found else None,
        logprobs=msgspec.json.decode(found["logprobs"]) if "logprobs" in found else [],
        sample_rate=sample_rate,
    )


@contextmanager
def translated(url: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNAVAILABLE:
            raise Unreachable(f"the server at {url} is not available: {error.details()}") from None
        raise OmnitritonError(error.details()) from None
