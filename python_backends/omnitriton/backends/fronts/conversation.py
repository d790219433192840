"""OpenAI's `messages` and `tools` JSON. Keys that have no bearing on the prompt, such as `name`, are passed over."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from omnitriton.backends.fronts import limits
from omnitriton.protocol.counts import MOST_ENTRIES, MOST_MESSAGES
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.fields import parse_json
from omnitriton.protocol.messages import Attachment, MediaKind, Turn
from omnitriton.protocol.parameters import Detail, NamedTool, Parameters
from omnitriton.protocol.settings import Limits

URL_PARTS: dict[str, MediaKind] = {"audio_url": "audio", "image_url": "image", "video_url": "video"}
DETAILS: dict[str, Detail] = {"low": "low", "high": "high", "original": "high"}  # any other leaves it to the request

Attach = Callable[[MediaKind, bytes, str], Attachment]  # from a file as it was sent, and its field


class _Url(Struct):
    url: str
    detail: Any = None


class _Data(Struct):
    data: str


class _Part(Struct):
    type: Literal["text", "input_audio", "audio_url", "image_url", "video_url"]
    text: str | None = None
    input_audio: _Data | None = None
    audio_url: _Url | str | None = None
    image_url: _Url | str | None = None
    video_url: _Url | str | None = None


class _Image(Struct):
    image_url: _Url | str


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _Tool(Struct, omit_defaults=True):
    """A tool's definition, or a call to it."""

    function: _Function
    id: str | None = None


_Tools = Annotated[list[_Tool], Meta(max_length=MOST_ENTRIES)]


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[_Part], Meta(max_length=MOST_ENTRIES)] | None = None
    tool_calls: _Tools | None = None
    tool_call_id: str | None = None
    images: Any = None  # of a reply. Some clients give the key another meaning in the user's turns


_Messages = Annotated[list[_Message], Meta(max_length=MOST_MESSAGES)]


def parse(text: str, attach: Attach, allowed: Limits) -> list[Turn]:
    messages = parse_json("messages", text, _Messages)
    parts = [part for message in messages if isinstance(message.content, list) for part in message.content]
    images = [_reply_images(message, f"messages[{at}].images") for at, message in enumerate(messages)]
    files = sum(part.type != "text" for part in parts) + sum(map(len, images))
    limits.check_files(files, allowed)  # before any is read
    return [_turn(message, images[at], f"messages[{at}]", attach) for at, message in enumerate(messages)]


def check_tools(text: str | None) -> str | None:
    """None if it lists no tool."""
    return text if text and parse_json("tools", text, _Tools | None) else None


def check_tool_choice(parameters: Parameters, tools: str | None) -> None:
    choice = parameters.tool_choice
    if parameters.requires_call and not tools:
        raise RequestError("sampling_parameters.tool_choice", "asks for a call, and there are no tools")
    if tools and isinstance(choice, NamedTool):
        names = [tool.function.name for tool in parse_json("tools", tools, list[_Tool])]
        if choice.function.name not in names:
            raise RequestError("sampling_parameters.tool_choice", f"{choice.function.name!r} is not among the tools")


def _reply_images(message: _Message, field: str) -> list[_Image]:
    try:
        return msgspec.convert(message.images or [], list[_Image]) if message.role == "assistant" else []
    except msgspec.ValidationError as error:
        raise RequestError(field, str(error)) from None


def _turn(message: _Message, images: list[_Image], within: str, attach: Attach) -> Turn:
    field = f"{within}.content"
    role = "system" if message.role == "developer" else message.role
    content = [_Part("text", message.content)] if isinstance(message.content, str) else message.content or []
    parts = [_part(part, f"{field}[{at}]", attach) for at, part in enumerate(content)]
    if role != "user" and any(isinstance(part, Attachment) for part in parts):
        raise RequestError(field, "only the user's turns may hold media; a reply's pictures go in its images")
    calls = msgspec.json.encode(message.tool_calls or []).decode()
    made = [_file("image", each.image_url, f"{within}.images[{at}]", attach) for at, each in enumerate(images)]
    return Turn(role, [part for part in parts if part != ""], calls, message.tool_call_id, made)


def _part(part: _Part, field: str, attach: Attach) -> str | Attachment:
    value = getattr(part, part.type)
    if value is None:
        raise RequestError(field, f"a part of type {part.type} needs the key {part.type}")
    if part.type == "text":
        return value
    if part.type == "input_audio":
        return attach("audio", value.data.encode(), f"{field}.input_audio")
    return _file(URL_PARTS[part.type], value, f"{field}.{part.type}", attach)


def _file(kind: MediaKind, value: _Url | str, field: str, attach: Attach) -> Attachment:
    url = value if isinstance(value, str) else value.url
    if not url.startswith(("data:", "sha256:")):
        raise RequestError(field, "the server fetches nothing: send the file as a base64 data URL")
    file = attach(kind, url.encode(), field)
    return file if isinstance(value, str) else replace(file, detail=DETAILS.get(str(value.detail)))
