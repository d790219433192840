"""Which of a conversation's items a response is given, when Triton refuses to take them all."""

import re
from bisect import bisect_right
from typing import Any

from omnitriton.gateway.errors import ApiError
from omnitriton.gateway.realtime import trials
from omnitriton.gateway.realtime.config import Config
from omnitriton.gateway.realtime.connection import Connection
from omnitriton.gateway.realtime.conversation import Conversation, Item, expendable, messages

ABOUT_THE_PROMPT = re.compile(r"request$|messages(?:\[(\d+)\])?")


class Context:
    """Owns one response's choice of items, on the gateway's event loop.

    An item that is refused even alone is deleted. If there is none, earlier items are left out, and they are forgotten
    only once that has worked.
    """

    def __init__(self, connection: Connection, conversation: Conversation, config: Config) -> None:
        self._connection = connection
        self._conversation = conversation
        self._config = config
        self._offered = [item for item in conversation.items if item.id not in conversation.forgotten]
        self._left_out: set[str] = set()
        self._usable: set[str] = set()

    @property
    def items(self) -> list[Item]:
        return [item for item in self._offered if item.id not in self._left_out]

    async def shrink(self, refusal: ApiError) -> None:
        """Raises if it is no use to try again."""
        items = self.items
        about = ABOUT_THE_PROMPT.match(refusal.param or "")
        if not (about and items):
            raise refusal
        named = [self._source(items, int(about[1]))] if about[1] else []
        for suspect in (*named, max(items, key=lambda item: item.tokens)):
            if reason := await self._refusal_of(suspect):
                self._delete(suspect, reason)
                return
        if not (spare := expendable(items)):
            raise refusal
        self._left_out.update(item.id for item in spare)

    def accepted(self) -> None:
        """What made room for one long item is not forgotten: the next response leaves out that item instead."""
        if self._left_out and 2 * self._offered[-1].tokens <= sum(item.tokens for item in self._offered):
            self._conversation.forgotten |= self._left_out & {item.id for item in self._conversation.items}

    def _source(self, items: list[Item], index: int) -> Item:
        """The item that made the message at `index`."""

        def count(last: int) -> int:
            return len(messages(self._config.instructions, items[: last + 1]))

        return items[bisect_right(range(len(items) - 1), index, key=count)]

    async def _refusal_of(self, item: Item) -> ApiError | None:
        """Raises if the settings are refused with no item at all."""
        if item.id in self._usable:
            return None
        if not (refusal := await self._try(item.parts())):
            self._usable.add(item.id)
        elif without_it := await self._try([]):
            raise without_it
        return refusal

    async def _try(self, parts: list[dict[str, Any]]) -> ApiError | None:
        return await trials.chat(self._connection.state.triton, self._config, parts)

    def _delete(self, item: Item, reason: ApiError) -> None:
        """If it is the newest, there is nothing left to answer, and the response fails."""
        error = ApiError(400, f"item {item.id} was deleted, since it cannot be used: {reason.problem}", code="bad_item")
        newest = item is self._offered[-1]
        self._offered = [other for other in self._offered if other is not item]
        self._left_out.clear()
        if any(other is item for other in self._conversation.items):
            self._conversation.remove(item.id)
            self._connection.emit("conversation.item.deleted", item_id=item.id)
        if newest:
            raise error
        self._connection.emit("error", error=error.error)
