"""`/v1/realtime`: OpenAI's protocol for spoken conversations and live captions, over a WebSocket."""

import time
from typing import Annotated, Any, Literal

from fastapi import Request, Response, WebSocket
from pydantic import Field

from omnitriton.gateway import serialization
from omnitriton.gateway.realtime import events, trials
from omnitriton.gateway.realtime.captions import Captions
from omnitriton.gateway.realtime.connection import Connection
from omnitriton.gateway.realtime.session import Session
from omnitriton.gateway.serialization import Fields, as_json, new_id, parse

SESSIONS: dict[str, type[Session | Captions]] = {"realtime": Session, "transcription": Captions}

router = serialization.router()


class Expiry(Fields):
    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[int, Field(ge=10, le=7200)] = 600


class NewSecret(Fields):
    expires_after: Expiry = Expiry()
    session: dict[str, Any] = {}


@router.post("/realtime/client_secrets")
async def client_secret(body: NewSecret, request: Request) -> Response:
    state = request.app.state
    status = await state.triton.status()
    kind = _kind(body.session.get("type"), status)
    model = await state.triton.serving(kind.front, str(body.session.get("model") or ""))
    config = kind.defaults(status).updated(body.session)
    await trials.check(state.triton, config, kind.defaults(status))
    expires_at = int(time.time()) + body.expires_after.seconds
    secret = state.client_secrets.issue(body.session | {"type": config.type}, expires_at)
    session = {"id": new_id("sess_"), "object": "realtime.session", "model": model, **config.shown()}
    return as_json({"value": secret, "expires_at": expires_at, "session": session})


@router.websocket("/realtime")
async def realtime(socket: WebSocket, model: str | None = None, intent: str | None = None) -> None:
    triton = socket.app.state.triton
    status = await triton.status()
    settings = socket.scope.get("client_secret") or {}
    first: Any = _kind(settings.get("type", intent), status)
    connection = Connection(socket, await triton.serving(first.front, model), status)
    session: Session | Captions = first(connection, first.defaults(status).updated(settings))

    async def handle(event: dict[str, Any]) -> None:
        """An update of another type begins a new session, if it is a good one."""
        nonlocal session
        wanted = _type_asked_for(event) or type(session)
        if isinstance(session, wanted):
            await session.handle(event)
            return
        await triton.serving(wanted.front, model)
        replacement = wanted(connection)
        await replacement.handle(event)
        connection.cancel_tasks()
        session = replacement

    await socket.accept("realtime" if "realtime" in socket.scope["subprotocols"] else None)
    connection.emit_session("session.created", session.config.shown())
    await connection.run(handle)


def _kind(asked: Any, status: dict[str, Any]) -> type[Session | Captions]:
    only_transcribes = "transcribe" in status["fronts"] and "chat" not in status["fronts"]
    return Captions if asked == "transcription" or only_transcribes else Session


def _type_asked_for(event: dict[str, Any]) -> type[Session | Captions] | None:
    if event["type"] == "transcription_session.update":
        return Captions
    if event["type"] == "session.update":
        return SESSIONS.get(str(parse(events.Update, event).session.get("type")))
    return None
