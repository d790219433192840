"""What the thinker asks of an LLM that is served elsewhere."""

from collections.abc import AsyncGenerator
from typing import Any, NamedTuple, Protocol

import msgspec

from omnitriton.protocol.messages import Chat, Reason, Text
from omnitriton.protocol.parameters import Parameters

LARGEST_SEED = 2**32  # a front's own seeds are larger, and some servers refuse any seed
LONGEST_COMPLAINT = 500  # characters of an LLM's error that are passed on


class LlmError(RuntimeError):
    """The LLM's fault, or the network's. It fails one request."""


class End(NamedTuple):
    reason: Reason
    usage: tuple[int, int]  # tokens in and out
    calls: list[dict[str, Any]]  # in OpenAI's form


class Llm(Protocol):
    def reply(self, chat: Chat) -> AsyncGenerator[Text | End]:
        """An empty `Text` only shows that it is at work. Closing the generator cancels the request."""

    async def close(self) -> None: ...


def given(parameters: Parameters, *keys: str) -> dict[str, Any]:
    """Those of `keys` that the request has set, as JSON has them. The LLM's own defaults hold for the rest."""
    values = msgspec.to_builtins(parameters, str_keys=True) | {"stop": parameters.stop_texts or None}
    if not 0 <= (parameters.seed or 0) < LARGEST_SEED:
        del values["seed"]
    return {key: values[key] for key in keys if values.get(key) is not None}
