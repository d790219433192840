"""How requests are read and events are written, for all routes."""

import base64
import secrets
from codecs import BOM_UTF8
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Annotated, Any, ClassVar, TypeVar

import pydantic_core
from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, BeforeValidator, ValidationError, model_validator

from omnitriton.client import Chunk
from omnitriton.gateway.errors import bad, from_validation

SSE = "text/event-stream"
Pieces = AsyncGenerator[bytes, None]
Shape = TypeVar("Shape", bound=BaseModel)
# OpenAI gives a voice of one's own as {"id": name}.
Voice = Annotated[str, BeforeValidator(lambda given: given.get("id") if isinstance(given, dict) else given)]


class Fields(BaseModel, extra="forbid", allow_inf_nan=False):
    """A missing field, `null` and `""` are the same. A field that could not be honoured is refused, not ignored."""

    # Fields that have no bearing on the result, and fields that are taken only at values which ask for nothing.
    passed_over: ClassVar[set[str]] = set()
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {
            key: value
            for key, value in given.items()
            if key not in cls.passed_over and value not in (None, "", *cls.neutral.get(key, ()))
        }

    def pick(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}


class Body(Fields):
    model: str | None = None

    passed_over = {"user", "safety_identifier"}


def merged(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """`over` wins, key by key at every depth, but not with a null."""
    result = dict(under)
    for key, value in over.items():
        if isinstance(value, dict) and isinstance(under.get(key), dict):
            result[key] = merged(under[key], value)
        elif value is not None:
            result[key] = value
    return result


def parse_json(data: str | bytes) -> Any:
    """Unlike the standard library, this parser refuses NaN, half a surrogate pair, and nesting past 200 levels."""
    try:
        return pydantic_core.from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise bad(None, f"the JSON cannot be read: {error}") from None


def parse(shape: type[Shape], fields: Any) -> Shape:
    try:
        return shape.model_validate(fields)
    except ValidationError as error:
        raise from_validation(error.errors()) from None


def is_json(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("application/json")


async def read_json(request: Request, shape: type[Shape]) -> Shape:
    if is_json(request) and isinstance(fields := parse_json((await request.body()).removeprefix(BOM_UTF8)), dict):
        return parse(shape, fields)
    raise bad(None, "the body must be a JSON object, sent with Content-Type: application/json")


class _Route(APIRoute):
    """A route that takes a `body` and the `request` is called directly, since FastAPI's way delays first audio."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        if not (shape := self.endpoint.__annotations__.get("body")):
            return super().get_route_handler()

        async def directly(request: Request) -> Response:
            return await self.endpoint(await read_json(request, shape), request)

        return directly


def router() -> APIRouter:
    return APIRouter(prefix="/v1", route_class=_Route)


def event(data: dict[str, Any]) -> bytes:
    return b"data: " + pydantic_core.to_json(data) + b"\n\n"


def b64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def usage(last: Chunk) -> dict[str, Any]:
    read, made = last.num_input_tokens, last.num_output_tokens
    return {"input_tokens": read, "output_tokens": made, "total_tokens": read + made}


def as_json(data: dict[str, Any]) -> Response:
    return Response(pydantic_core.to_json(data), media_type="application/json")
