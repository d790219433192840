"""OpenAI's `messages` and `tools` JSON. Keys that have no bearing on the prompt, such as `name`, are passed over."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from omnitriton.backends.fields import file_bytes, parse_json
from omnitriton.errors import RequestError
from omnitriton.messages import Attachment, MediaKind, Turn

URL_PARTS: dict[str, MediaKind] = {"audio_url": "audio", "image_url": "image", "video_url": "video"}


class _Url(Struct):
    url: str


class _Data(Struct):
    data: str


class _Part(Struct):
    type: Literal["text", "input_audio", "audio_url", "image_url", "video_url"]
    text: str | None = None
    input_audio: _Data | None = None
    audio_url: _Url | str | None = None
    image_url: _Url | str | None = None
    video_url: _Url | str | None = None


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _Tool(Struct):
    """A tool's definition, or a call to it."""

    function: _Function


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    tool_calls: list[_Tool] | None = None


def parse(text: str) -> list[Turn]:
    messages = parse_json("messages", text, list[_Message])
    return [_turn(message, f"messages[{at}].content") for at, message in enumerate(messages)]


def check_tools(text: str | None) -> str | None:
    """None if it lists no tool."""
    return text if text and parse_json("tools", text, list[_Tool] | None) else None


def _turn(message: _Message, field: str) -> Turn:
    role = "system" if message.role == "developer" else message.role
    content = [_Part("text", message.content)] if isinstance(message.content, str) else message.content or []
    parts = [_part(part, f"{field}[{at}]") for at, part in enumerate(content)]
    if role != "user" and any(isinstance(part, Attachment) for part in parts):
        raise RequestError(field, "only the user's turns may hold media")
    return Turn(role, [part for part in parts if part != ""], msgspec.json.encode(message.tool_calls or []).decode())


def _part(part: _Part, field: str) -> str | Attachment:
    value = getattr(part, part.type)
    if value is None:
        raise RequestError(field, f"a part of type {part.type} needs the key {part.type}")
    if part.type == "text":
        return value
    if part.type == "input_audio":
        return Attachment("audio", file_bytes(value.data.encode()), f"{field}.input_audio")
    url = value if isinstance(value, str) else value.url
    if not url.startswith("data:"):
        raise RequestError(f"{field}.{part.type}", "the server fetches nothing: send the file as a base64 data URL")
    return Attachment(URL_PARTS[part.type], file_bytes(url.encode()), f"{field}.{part.type}")
