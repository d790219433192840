"""Finished responses, for `previous_response_id` and for references to their items."""

from typing import Any, NamedTuple

from omnitriton.gateway.errors import ApiError
from omnitriton.gateway.responses import items
from omnitriton.gateway.responses.items import Item, Turn
from omnitriton.gateway.serialization import parse
from omnitriton.gateway.store import Store
from omnitriton.sdk import Chunk, wire

EARLIER = "previous_response_id"
TURN_BYTES = 600  # of Python objects, besides its text
GONE = "it was deleted, was not stored, or has made room for newer ones"


class Stored(NamedTuple):
    response: dict[str, Any]
    turns: list[Turn]  # the whole conversation, so that it outlives the responses before it


class Memory:
    """Owns the gateway's stored responses, on its event loop."""

    def __init__(self, limit: int) -> None:
        self._store: Store[Stored | str] = Store(limit)  # an output item's id gives its response's

    def keep(self, prompt: list[Turn], response: dict[str, Any], reply: Chunk) -> bool:
        turns = [Turn(turn.message, EARLIER) for turn in prompt]
        turns.append(Turn({"role": "assistant", "content": reply.text}, EARLIER))
        for call in reply.tool_calls:
            items.append_call(turns, call, EARLIER)
        for item in response["output"]:
            self._store.put(item["id"], response["id"], 0)
        size = len(wire.to_json([response, *(turn.message for turn in turns)])) + TURN_BYTES * len(turns)
        return self._store.put(response["id"], Stored(response, turns), size)

    def response(self, name: str, field: str | None = None) -> Stored:
        if isinstance(stored := self._store.get(name), Stored):
            return stored
        problem = f"there is no response {name[:80]!r}: {GONE}"
        raise ApiError(400, problem, field, "previous_response_not_found") if field else ApiError(404, problem)

    def item(self, name: str, field: str) -> Item:
        owner = self._store.get(name)
        if isinstance(owner, str) and isinstance(stored := self._store.get(owner), Stored):
            return parse(Item, next(item for item in stored.response["output"] if item["id"] == name))
        raise ApiError(400, f"there is no item {name[:80]!r}: {GONE}", field)

    def delete(self, name: str) -> None:
        self.response(name)
        self._store.remove(name)
