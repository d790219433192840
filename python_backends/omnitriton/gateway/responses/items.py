"""A request's input items, and the chat messages that they make."""

import asyncio
import mimetypes
import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from omnitriton.gateway.errors import bad
from omnitriton.gateway.media_fetcher import Fetcher
from omnitriton.protocol.fields import file_bytes

MOST_PARTS = 256
NEEDS = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "item_reference": ("id",),
}
DECLARED_TYPE = re.compile(r"data:(audio|image|video|text)/")


class Sound(BaseModel):
    data: str


class Part(BaseModel):
    """Like an item, it may have any other key, since clients send back all that they were given."""

    type: Literal["input_text", "output_text", "refusal", "input_image", "input_audio", "input_file"]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None
    input_audio: Sound | None = None
    file_data: str | None = None
    file_url: str | None = None
    filename: str | None = None

    async def for_chat(self, field: str, fetcher: Fetcher) -> dict[str, Any]:
        match self.type:
            case "input_audio" if self.input_audio:
                return {"type": "input_audio", "input_audio": {"data": self.input_audio.data}}
            case "input_image" if self.image_url:
                return await self._media("image", self.image_url, field, fetcher)
            case "input_file" if reference := self.file_data or self.file_url:
                return await self._file(reference, field, fetcher)
            case "input_audio" | "input_image" | "input_file":
                raise bad(field, "send the file itself, or its URL: this server keeps no files by id")
        return {"type": "text", "text": self.text or self.refusal or ""}

    async def _file(self, reference: str, field: str, fetcher: Fetcher) -> dict[str, Any]:
        if declared := DECLARED_TYPE.match(reference):
            kind = declared[1]
        else:
            name = self.filename or (self.file_url or "").partition("?")[0]
            kind = (mimetypes.guess_type(name[-200:])[0] or "").partition("/")[0]
        if kind in ("audio", "image", "video"):
            return await self._media(kind, reference, field, fetcher)
        if kind != "text":
            raise bad(field, "expected a recording, a picture, a video or plain text, by its media type or its name")
        data = await asyncio.to_thread(file_bytes, (await fetcher.data_url(reference, field)).encode())
        try:
            return {"type": "text", "text": data.decode("utf-8-sig")}
        except UnicodeDecodeError as error:
            raise bad(field, f"the text is not UTF-8 (byte {error.start})") from None

    async def _media(self, kind: str, reference: str, field: str, fetcher: Fetcher) -> dict[str, Any]:
        url = await fetcher.data_url(reference, field)
        url = url if url.startswith("data:") else f"data:;base64,{url}"
        return {"type": f"{kind}_url", f"{kind}_url": {"url": url, "detail": self.detail}}


def _as_parts(given: Any) -> Any:
    return [{"type": "input_text", "text": given}] if isinstance(given, str) else given


Parts = Annotated[list[Part], Field(max_length=MOST_PARTS), BeforeValidator(_as_parts)]


class Item(BaseModel):
    type: Literal["message", "function_call", "function_call_output", "item_reference", "reasoning"] = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Parts | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_reasoning(cls, given: Any) -> Any:
        """Another model's reasoning means nothing to this one."""
        return {"type": "reasoning"} if isinstance(given, dict) and given.get("type") == "reasoning" else given

    @model_validator(mode="after")
    def _whole(self) -> "Item":
        if missing := [key for key in NEEDS.get(self.type, ()) if getattr(self, key) is None]:
            raise ValueError(f"a {self.type} needs {' and '.join(missing)}")
        return self


class Turn(NamedTuple):
    """A chat's message. It is shared by every response that follows it, so it is never changed."""

    message: dict[str, Any]
    field: str  # where the request has it


async def append(turns: list[Turn], item: Item, field: str, fetcher: Fetcher) -> None:
    if item.type == "function_call":
        append_call(turns, {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}, field)
        return
    key = "content" if item.type == "message" else "output"
    parts = [await part.for_chat(f"{field}.{key}[{at}]", fetcher) for at, part in enumerate(getattr(item, key) or ())]
    if item.type == "message":
        turns.append(Turn({"role": item.role, "content": parts}, field))
    elif item.type == "function_call_output":
        text = "\n".join(part["text"] for part in parts if part["type"] == "text")
        turns.append(Turn({"role": "tool", "tool_call_id": item.call_id, "content": text or " "}, field))
        if media := [part for part in parts if part["type"] != "text"]:  # only the user's turns may hold them
            turns.append(Turn({"role": "user", "content": media}, f"{field}.output"))


def append_call(turns: list[Turn], call: dict[str, Any], field: str) -> None:
    """A reply's text and its calls are one turn."""
    joins = turns and turns[-1].message["role"] == "assistant"
    message = turns.pop().message if joins else {"role": "assistant", "content": []}
    calls = [*message.get("tool_calls", ()), {"type": "function", **call}]
    turns.append(Turn(message | {"tool_calls": calls}, field))


def shortened(turns: list[Turn]) -> list[Turn] | None:
    """Without the older half of the earlier exchanges, or None if there is only one. System messages stay."""
    roles = [turn.message["role"] for turn in turns]
    starts = [at for at, role in enumerate(roles) if role == "user"][1:]
    if not starts:
        return None
    cut = starts[(len(starts) - 1) // 2]
    return [turn for at, turn in enumerate(turns) if at >= cut or roles[at] in ("system", "developer")]
