"""What every request passes first: its id, the API key, readiness, the body's limit, and the watch for a hang-up."""

import asyncio
import hmac
import re
from urllib.parse import unquote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omnitriton.client import wire
from omnitriton.gateway.errors import ApiError
from omnitriton.gateway.framing import new_id

REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)  # it goes into a header and into logs
UNGUARDED = re.compile(r"/|/health|/playground/[\w.-]+")
KEY_PROTOCOL = "openai-insecure-api-key."  # a browser's WebSocket cannot set a header
HUNG_UP = 499


class Edge:
    """Plain ASGI, since Starlette's own middleware base puts a queue in the way of every chunk."""

    def __init__(self, app: ASGIApp, api_key: str | None, max_body_bytes: int) -> None:
        self._app, self._key, self._limit = app, (api_key or "").encode(), max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        headers, status = Headers(scope=scope), HUNG_UP
        given = headers.get("x-request-id", "")
        wire.REQUEST_ID.set(name := given if REQUEST_ID.fullmatch(given) else new_id("req_"))

        async def stamped(message: Message) -> None:
            nonlocal status
            if "headers" in message:
                status = message.get("status", 101)
                message["headers"] = [*message["headers"], (b"x-request-id", name.encode())]
            await send(message)

        try:
            self._admit(scope, headers)
            if scope["type"] == "websocket":
                await self._app(scope, receive, stamped)
            elif (body := await self._read(headers, receive)) is not None:
                await self._until_hang_up(scope, body, receive, stamped)
        except ApiError as error:
            await error.response()(scope, receive, stamped)
        except Exception:
            status = 500
            raise
        finally:
            scope["app"].state.metrics.responses.labels(getattr(scope.get("route"), "path", ""), status).inc()

    def _admit(self, scope: Scope, headers: Headers) -> None:
        if self._key and not UNGUARDED.fullmatch(scope["path"]):
            scheme, _, token = headers.get("authorization", "").partition(" ")
            offers = [unquote(each.removeprefix(KEY_PROTOCOL), "latin-1") for each in scope.get("subprotocols", ())]
            offers += [token.strip()] * (scheme.lower() == "bearer")
            if not any(hmac.compare_digest(offer.encode("latin-1"), self._key) for offer in offers):
                raise ApiError(401, "send this server's API key as Authorization: Bearer KEY")
        if not scope["app"].state.warm and scope.get("method", "POST") == "POST":
            raise ApiError(503, "the server is starting or stopping: try again shortly")

    async def _read(self, headers: Headers, receive: Receive) -> bytes | None:
        """None if the client left first."""
        pieces, size, declared = [], 0, int(headers.get("content-length", 0))
        while max(size, declared) <= self._limit:
            if (message := await receive())["type"] == "http.disconnect":
                return None
            pieces.append(message.get("body", b""))
            size += len(pieces[-1])
            if not message.get("more_body") and size <= self._limit:
                return b"".join(pieces)
        raise ApiError(413, f"the body is too large: the limit is {self._limit} bytes")

    async def _until_hang_up(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Cancels the route when its client goes, whether it is streaming or still waiting for a whole result."""
        unread, task, answered = [body], asyncio.current_task(), False
        assert task

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await asyncio.Future()

        async def noted(message: Message) -> None:
            nonlocal answered
            answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        async def watch() -> None:
            await receive()  # the body is read, so this is the end of the connection or of the response
            if not answered:
                task.cancel()

        watcher = asyncio.create_task(watch())
        try:
            await self._app(scope, replay, noted)
        except asyncio.CancelledError:
            if not watcher.done():
                raise
        finally:
            watcher.cancel()
