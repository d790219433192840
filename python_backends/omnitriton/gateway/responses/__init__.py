"""`/v1/responses`: a chat whose conversation is a list of items, and may be kept by the gateway."""

import re
from contextlib import aclosing
from functools import partial
from typing import Any

from fastapi import Request, Response

from omnitriton.gateway import serialization
from omnitriton.gateway.errors import OVER_CONTEXT, ApiError
from omnitriton.gateway.responses import items
from omnitriton.gateway.responses.items import Turn
from omnitriton.gateway.responses.memory import EARLIER
from omnitriton.gateway.responses.reply import Reply
from omnitriton.gateway.responses.request import LOGPROBS, NewResponse
from omnitriton.gateway.serialization import SSE, as_json, note_ignored
from omnitriton.gateway.streaming import Streamed
from omnitriton.gateway.triton_client import Chunks, ReplyBudget, TritonClient, whole

NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}
PLACE = re.compile(r"messages\[(\d+)\](\.content\[\d+\])?")

router = serialization.router()


@router.post("/responses")
async def create(body: NewResponse, request: Request) -> Response:
    state = request.app.state
    model = await state.triton.serving("chat", body.model)
    if set(body.include) - {LOGPROBS}:  # the others are of reasoning and of OpenAI's own tools
        note_ignored("include")
    turns = await _conversation(body, state)
    reply = Reply(body, model, partial(state.responses.keep, turns))
    chunks = _chat(state.triton, body, turns)
    if body.stream:
        return Streamed(reply.events(chunks), SSE, reply.failure)
    return as_json(reply.finished(await whole(chunks, ReplyBudget(state.max_body_bytes))))


@router.get("/responses/{name}")
async def retrieve(name: str, request: Request) -> Response:
    return as_json(request.app.state.responses.response(name).response)


@router.delete("/responses/{name}")
async def delete(name: str, request: Request) -> dict[str, Any]:
    request.app.state.responses.delete(name)
    return {"id": name, "object": "response", "deleted": True}


async def _conversation(body: NewResponse, state: Any) -> list[Turn]:
    """Without the instructions, which a later response does not inherit."""
    earlier = body.previous_response_id
    turns = list(state.responses.response(earlier, EARLIER).turns) if earlier else []
    fetcher = state.fetcher()
    for at, item in enumerate(body.input):
        field = f"input[{at}]"
        given = state.responses.item(item.id, f"{field}.id") if item.type == "item_reference" else item
        await items.append(turns, given, field, fetcher)
    return turns


async def _chat(triton: TritonClient, body: NewResponse, turns: list[Turn]) -> Chunks:
    """If `truncation` allows it, `turns` loses its older exchanges until it fits, and is stored like that."""
    opening = [Turn({"role": "system", "content": body.instructions}, "instructions")] if body.instructions else []
    while True:
        try:
            async with aclosing(_start(triton, body, opening + turns)) as chunks:
                async for chunk in chunks:
                    yield chunk
            return
        except ApiError as error:
            truncates = error.code == OVER_CONTEXT and body.truncation == "auto"
            if not (shorter := truncates and items.shortened(turns)):
                raise _renamed(error, opening + turns) from None
            turns[:] = shorter


def _start(triton: TritonClient, body: NewResponse, turns: list[Turn]) -> Chunks:
    if not turns:
        raise ApiError(400, "there is nothing to respond to", "input")
    messages = [turn.message for turn in turns]
    return triton.stream("chat", lambda client: client.chat(messages=messages, **body.options()), NAMES)


def _renamed(error: ApiError, turns: list[Turn]) -> ApiError:
    """Triton names a message, and the client knows of items."""
    if not (place := PLACE.match(error.param or "")):
        return error
    field = turns[int(place[1])].field
    part = place[2] if place[2] and field.endswith("]") else ""
    return ApiError(400, error.problem, field + part, error.code)
