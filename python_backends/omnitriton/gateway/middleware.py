"""What every request passes first: its id and span, the key or origin, readiness, the body's limit, a hang-up."""

import asyncio
import hmac
import re
from collections.abc import Sequence
from urllib.parse import unquote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omnitriton.gateway import origins
from omnitriton.gateway.client_slots import CLIENT
from omnitriton.gateway.errors import ApiError
from omnitriton.gateway.serialization import IGNORED, new_id
from omnitriton.protocol.spans import NO_SPAN, Span, trace_context
from omnitriton.sdk import wire

REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)  # it goes into a header and into logs
UNGUARDED = re.compile(r"/|/health|/playground/[\w.-]+")
KEY_PROTOCOL = "openai-insecure-api-key."  # a browser's WebSocket cannot set a header
READING = ("GET", "HEAD")  # the browser itself keeps their answers from another site's page
HUNG_UP = 499


class Middleware:
    """Holds the API key and the body's limit, and runs on the gateway's event loop. It is plain ASGI, since Starlette's
    own middleware base puts a queue in the way of every chunk.
    """

    def __init__(
        self, app: ASGIApp, api_key: str | None, max_body_bytes: int, allowed_origins: Sequence[str] = ()
    ) -> None:
        self._app = app
        self._key = (api_key or "").encode()
        self._limit = max_body_bytes
        self._origins = allowed_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        status = HUNG_UP
        given = headers.get("x-request-id", "")
        request_id = given if REQUEST_ID.fullmatch(given) else new_id("req_")
        wire.REQUEST_ID.set(request_id)
        CLIENT.set(scope["client"][0] if scope.get("client") else "")
        span = _start_span(scope, headers)
        wire.TRACE.set(span.context)
        ignored: set[str] = set()
        IGNORED.set(ignored)

        async def stamped(message: Message) -> None:
            nonlocal status
            if "headers" in message:
                status = message.get("status", 101)
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
                if ignored:
                    message["headers"].append((b"x-ignored-fields", ", ".join(sorted(ignored)).encode()))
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
            route = getattr(scope.get("route"), "path", "")
            scope["app"].state.metrics.responses.labels(route, status).inc()
            if span.sampled:
                _end_span(span, scope.get("method", "GET"), route, status, request_id)

    def _admit(self, scope: Scope, headers: Headers) -> None:
        if not self._has_key(scope, headers) and self._key and not UNGUARDED.fullmatch(scope["path"]):
            raise ApiError(401, "send this server's API key as Authorization: Bearer KEY")
        if not (self._key or scope.get("method") in READING or origins.is_trusted(headers, self._origins)):
            problem = f"pages at {headers['origin'][:80]!r} may not call this server: start it with --allowed-origin"
            raise ApiError(403, problem, code="origin_not_allowed")
        if not scope["app"].state.warm and scope.get("method", "POST") == "POST":
            raise ApiError(503, "the server is starting or stopping: try again shortly")

    def _has_key(self, scope: Scope, headers: Headers) -> bool:
        """A client secret is a key to realtime sessions alone. Its settings are left in the scope."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offers = [unquote(each.removeprefix(KEY_PROTOCOL), "latin-1") for each in scope.get("subprotocols", ())]
        offers += [token.strip()] * (scheme.lower() == "bearer")
        if (scope["type"], scope["path"]) == ("websocket", "/v1/realtime"):
            for offer in offers:
                if settings := scope["app"].state.client_secrets.redeem(offer):
                    scope["client_secret"] = settings
                    return True
        return any(hmac.compare_digest(offer.encode("latin-1"), self._key) for offer in offers)

    async def _read(self, headers: Headers, receive: Receive) -> bytes | None:
        """None if the client left first."""
        pieces = []
        size = 0
        declared = int(headers.get("content-length", 0))
        while max(size, declared) <= self._limit:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            pieces.append(message.get("body", b""))
            size += len(pieces[-1])
            if not message.get("more_body") and size <= self._limit:
                return b"".join(pieces)
        raise ApiError(413, f"the body is too large: the limit is {self._limit} bytes")

    async def _until_hang_up(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Cancels the route when its client goes, whether it is streaming or still waiting for a whole result."""
        unread = [body]
        task = asyncio.current_task()
        answered = False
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


def _start_span(scope: Scope, headers: Headers) -> Span:
    """Health checks, scrapes and the playground's files would crowd out the requests."""
    tracer = scope["app"].state.tracer
    if not tracer.enabled or not scope["path"].startswith("/v1/"):
        return NO_SPAN
    return tracer.start("gateway", trace_context(headers), "SERVER")


def _end_span(span: Span, method: str, route: str, status: int, request_id: str) -> None:
    """The path itself is left out: it may hold a voice's name."""
    span.rename(f"{method} {route}".strip())
    span.annotate({"http.request.method": method, "http.route": route, "http.response.status_code": status})
    span.annotate({"omnitriton.request_id": request_id})
    if status >= 500:
        span.fail(f"HTTP {status}")
    span.end()
