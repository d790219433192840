"""A session's items, and the chat messages that they make."""

from typing import Any, Literal

from pydantic import BaseModel, Field, PrivateAttr, model_validator

from omnitriton.gateway.errors import ApiError, bad
from omnitriton.gateway.framing import new_id

CHARACTERS_A_SECOND = 15  # of usual speech


class Part(BaseModel):
    type: Literal["input_text", "input_audio", "input_image", "output_text", "output_audio", "text", "audio"]
    text: str | None = None
    transcript: str | None = None
    image_url: str | None = None
    audio: str | None = Field(None, exclude=True)  # a WAV file's base64, once the session has it

    def for_chat(self) -> dict[str, Any]:
        if self.audio:
            return {"type": "input_audio", "input_audio": {"data": self.audio}}
        if self.image_url:
            return {"type": "image_url", "image_url": self.image_url}
        return {"type": "text", "text": self.text or self.transcript or ""}


class Item(BaseModel):
    id: str = Field(default_factory=lambda: new_id("item_"))
    type: Literal["message", "function_call", "function_call_output"]
    status: Literal["completed", "in_progress", "incomplete"] = "completed"
    role: Literal["system", "user", "assistant"] | None = None
    content: list[Part] | None = None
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

    def shown(self) -> dict[str, Any]:
        return {"object": "realtime.item", **self.model_dump(exclude_none=True)}

    def spoke(self, milliseconds: float) -> None:
        self._spoken_ms += milliseconds

    def truncate(self, heard_ms: int, speed: float) -> int:
        """Keeps about the words that were heard, so the model does not think that it said the rest."""
        if self.role != "assistant" or not self.content:
            raise bad("item_id", "only an assistant's message can be truncated")
        part, heard_ms = self.content[0], min(heard_ms, round(self._spoken_ms))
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
        self.id, self.items = new_id("conv_"), list[Item]()
        self.forgotten: set[str] = set()  # items that no longer fit the model's context

    def find(self, name: str, field: str = "item_id", code: str | None = None) -> int:
        for at, item in enumerate(self.items):
            if item.id == name:
                return at
        raise ApiError(400, f"there is no item {name[:80]!r}", field, code)

    def before(self, item: Item) -> str | None:
        return self.items[at - 1].id if item in self.items and (at := self.items.index(item)) else None

    def add(self, item: Item, after: str | None = None) -> None:
        if any(other.id == item.id for other in self.items):
            raise ApiError(400, "another item has that id", "item.id", "item_create_duplicate_item_id")
        at = len(self.items) if not after else 0 if after == "root" else self.find(after, "previous_item_id") + 1
        self.items.insert(at, item)

    def remove(self, name: str) -> None:
        del self.items[self.find(name)]
        self.forgotten.discard(name)


def messages(instructions: str, items: list[Item]) -> list[dict[str, Any]]:
    """A reply's text and its calls are one turn."""
    turns: list[dict[str, Any]] = [{"role": "system", "content": instructions}] if instructions else []
    for turn in (item.for_chat() for item in items):
        if "tool_calls" in turn and turns and turns[-1]["role"] == "assistant":
            turns[-1]["tool_calls"] = turns[-1].get("tool_calls", []) + turn["tool_calls"]
        elif turn["content"] or "tool_calls" in turn:
            turns.append(turn)
    return turns
