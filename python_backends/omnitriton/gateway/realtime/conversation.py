"""A session's items, and the chat messages that they make."""

from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PrivateAttr, model_validator

from omnitriton.gateway.errors import ApiError, bad
from omnitriton.gateway.serialization import new_id

CHARACTERS_A_SECOND = 15  # of usual speech
MOST_ITEMS = 1000
MOST_PARTS = 256
OUTWEIGHS = 2  # times
# Rough, since they only tell which items are the large ones.
BYTES_A_TOKEN = 4
AUDIO_CHARACTERS_A_TOKEN = 4000
PICTURE_TOKENS = 256
TURN_TOKENS = 8


class Part(BaseModel):
    type: Literal["input_text", "input_audio", "input_image", "output_text", "output_audio", "text", "audio"]
    text: str | None = None
    transcript: str | None = None
    image_url: str | None = None
    detail: Annotated[str, Field(max_length=16)] | None = None
    audio: str | None = Field(None, exclude=True)  # a WAV file's base64, once the session has it

    def for_chat(self) -> dict[str, Any]:
        if self.audio:
            return {"type": "input_audio", "input_audio": {"data": self.audio}}
        if self.image_url:
            return {"type": "image_url", "image_url": {"url": self.image_url, "detail": self.detail}}
        return {"type": "text", "text": self.text or self.transcript or ""}


class Item(BaseModel):
    """A message, a tool call or a tool's output, and how much of it was spoken. Its session changes it, on the
    gateway's event loop.
    """

    id: str = Field(default_factory=lambda: new_id("item_"))
    type: Literal["message", "function_call", "function_call_output"]
    status: Literal["completed", "in_progress", "incomplete"] = "completed"
    role: Literal["system", "user", "assistant"] | None = None
    content: Annotated[list[Part], Field(max_length=MOST_PARTS)] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | None = None

    _spoken_ms: float = PrivateAttr(0)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _whole(self) -> "Item":
        needs = {"message": ("role", "content"), "function_call": ("name", "arguments")}.get(self.type, ("call_id",))
        if missing := [key for key in needs if getattr(self, key) is None]:
            raise ValueError(f"a {self.type} needs {' and '.join(missing)}")
        return self

    @property
    def size(self) -> int:
        texts = [
            text for part in self.content or () for text in (part.text, part.transcript, part.image_url, part.audio)
        ]
        return 1000 + sum(
            len(text or "") for text in (*texts, self.id, self.call_id, self.name, self.arguments, self.output)
        )

    @property
    def tokens(self) -> int:
        """An estimate."""
        text = sum(len(part.get("text", "").encode()) for part in self.parts()) // BYTES_A_TOKEN
        audio = sum(len(part.audio or "") for part in self.content or ()) // AUDIO_CHARACTERS_A_TOKEN
        return TURN_TOKENS + text + audio + PICTURE_TOKENS * sum(bool(part.image_url) for part in self.content or ())

    def parts(self) -> list[dict[str, Any]]:
        """All that it holds, as a chat's parts."""
        parts = [part.for_chat() for part in self.content or ()]
        parts += [{"type": "text", "text": text} for text in (self.name, self.arguments, self.output) if text]
        return [part for part in parts if part.get("text") != ""]

    def shown(self) -> dict[str, Any]:
        return {"object": "realtime.item", **self.model_dump(exclude_none=True)}

    def spoke(self, milliseconds: float) -> None:
        self._spoken_ms += milliseconds

    def truncate(self, heard_ms: int, speed: float) -> int:
        """Keeps about the words that were heard, so the model does not think that it said the rest."""
        if self.role != "assistant" or not self.content:
            raise bad("item_id", "only an assistant's message can be truncated")
        part = self.content[0]
        heard_ms = min(heard_ms, round(self._spoken_ms))
        text = part.transcript or ""
        # The text of an unfinished reply has run ahead of its speech.
        rate = len(text) / max(self._spoken_ms, 1) if self.status == "completed" else CHARACTERS_A_SECOND * speed / 1000
        if (count := round(heard_ms * rate)) < len(text):
            part.transcript = text[: count + 1].rpartition(" ")[0] or text[:count]
        self._spoken_ms = heard_ms
        return heard_ms

    def for_chat(self) -> dict[str, Any]:
        if self.type == "function_call":
            call = {
                "id": self.call_id,
                "type": "function",
                "function": {"name": self.name, "arguments": self.arguments},
            }
            return {"role": "assistant", "content": [], "tool_calls": [call]}
        if self.type == "function_call_output":
            return {"role": "tool", "tool_call_id": self.call_id, "content": self.output or " "}
        parts = [part.for_chat() for part in self.content or ()]
        return {"role": self.role, "content": [part for part in parts if part.get("text") != ""]}


class Conversation:
    def __init__(self) -> None:
        self.id = new_id("conv_")
        self.items: list[Item] = []
        self.forgotten: set[str] = set()  # items that no longer fit the model's context

    def find(self, name: str, field: str = "item_id", code: str | None = None) -> int:
        for at, item in enumerate(self.items):
            if item.id == name:
                return at
        raise ApiError(400, f"there is no item {name[:80]!r}", field, code)

    def before(self, item: Item) -> str | None:
        return next((earlier.id for earlier, later in pairwise(self.items) if later is item), None)

    def part(self, name: str, at: int) -> Part | None:
        parts = [part for item in self.items if item.id == name for part in item.content or ()]
        return parts[at] if at < len(parts) else None

    def excess(self, limit: int) -> list[Item]:
        """The next items to delete, if there are too many or they hold more than `limit` bytes."""
        if len(self.items) <= MOST_ITEMS and sum(item.size for item in self.items) <= limit:
            return []
        return expendable(self.items) or self.items[:-1][:1]

    def add(self, item: Item, after: str | None = None) -> None:
        if any(other.id == item.id for other in self.items):
            raise ApiError(400, "another item has that id", "item.id", "item_create_duplicate_item_id")
        at = len(self.items) if not after else 0 if after == "root" else self.find(after, "previous_item_id") + 1
        self.items.insert(at, item)

    def remove(self, name: str) -> None:
        del self.items[self.find(name)]
        self.forgotten.discard(name)


def expendable(items: list[Item]) -> list[Item]:
    """The next to give up: an exchange that outweighs all the other earlier ones, or else the older half of them.

    An exchange runs from one turn of the user's to the next, so a call goes with its result. System messages stay.
    """
    said = [item for item in items if item.role != "system"]
    starts = [at for at, item in enumerate(said) if item.role == "user" or not at]
    earlier = [said[start:end] for start, end in pairwise(starts)] or [[item] for item in said[:-1]]
    weights = [sum(item.tokens for item in exchange) for exchange in earlier]
    if len(earlier) > 1 and max(weights) > OUTWEIGHS * (sum(weights) - max(weights)):
        return earlier[weights.index(max(weights))]
    return [item for exchange in earlier[: (len(earlier) + 1) // 2] for item in exchange]


def messages(instructions: str, items: list[Item]) -> list[dict[str, Any]]:
    """A reply's text and its calls are one turn."""
    turns: list[dict[str, Any]] = [{"role": "system", "content": instructions}] if instructions else []
    for turn in (item.for_chat() for item in items):
        if "tool_calls" in turn and turns and turns[-1]["role"] == "assistant":
            turns[-1]["tool_calls"] = turns[-1].get("tool_calls", []) + turn["tool_calls"]
        elif turn["content"] or "tool_calls" in turn:
            turns.append(turn)
    return turns
