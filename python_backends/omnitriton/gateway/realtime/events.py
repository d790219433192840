"""The events that a client sends."""

import base64
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from omnitriton.gateway.realtime.conversation import MOST_ITEMS, Item
from omnitriton.protocol.counts import MOST_ENTRIES


def _decoded(text: Any) -> bytes:
    if not isinstance(text, str):
        raise ValueError("expected base64")
    return base64.b64decode(text, validate=True)


class Update(BaseModel):
    session: dict[str, Any]


class Append(BaseModel):
    audio: Annotated[bytes, BeforeValidator(_decoded)]


class Create(BaseModel):
    item: Item
    previous_item_id: str | None = None


class Named(BaseModel):
    item_id: str


class Truncate(Named):
    audio_end_ms: Annotated[int, Field(ge=0)]


class Asked(BaseModel, extra="allow"):
    """Its other fields are laid over the session's, for this response alone."""

    metadata: Annotated[dict[str, str], Field(max_length=MOST_ENTRIES)] | None = None
    conversation: Literal["auto", "none"] | None = None
    input: Annotated[list[Item], Field(max_length=MOST_ITEMS)] | None = None


class Respond(BaseModel):
    response: Asked | None = None


class Cancel(BaseModel):
    response_id: str | None = None
