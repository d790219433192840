"""How requests are read and events are written, for all routes."""

import base64
import secrets
from codecs import BOM_UTF8
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextvars import ContextVar
from typing import Annotated, Any, ClassVar, TypeVar

import pydantic_core
from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, BeforeValidator, ValidationError, ValidationInfo, field_validator, model_validator

from omnitriton.gateway.errors import bad, from_validation
from omnitriton.protocol.counts import MOST_ENTRIES, TOO_MANY_VALUES, has_too_many_values
from omnitriton.sdk import Chunk

SSE = "text/event-stream"
Pieces = AsyncGenerator[bytes, None]
Shape = TypeVar("Shape", bound=BaseModel)
# OpenAI gives a voice of one's own as {"id": name}.
Voice = Annotated[str, BeforeValidator(lambda given: given.get("id") if isinstance(given, dict) else given)]
IGNORED: ContextVar[set[str] | None] = ContextVar("ignored", default=None)  # the middleware makes a header of them


def note_ignored(*names: str) -> None:
    """The names are ours, and never a client's text."""
    if (ignored := IGNORED.get()) is not None:
        ignored.update(names)


def _check_count(count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(f"it has {count} entries, and the limit is {limit}")


class Fields(BaseModel, extra="forbid", allow_inf_nan=False):
    """A missing field, `null` and `""` are the same. A field that could not be honoured is refused, not ignored."""

    # Fields that have no bearing on the result, and fields that are taken only at values which ask for nothing.
    passed_over: ClassVar[set[str]] = set()
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}
    most_entries: ClassVar[dict[str, int]] = {}  # for the fields that may have more than `MOST_ENTRIES`

    @field_validator("*", mode="before")
    @classmethod
    def _counted(cls, given: Any, info: ValidationInfo) -> Any:
        if isinstance(given, list | dict):
            _check_count(len(given), cls.most_entries.get(info.field_name or "", MOST_ENTRIES))
        return given

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        _check_count(len(given), MOST_ENTRIES)
        note_ignored(*(key for key in given.keys() & cls.passed_over if given[key] not in (None, "")))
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


def load_json(data: str | bytes) -> Any:
    """Unlike the standard library, this parser refuses NaN, half a surrogate pair, and nesting past 200 levels."""
    if has_too_many_values(data):
        raise ValueError(TOO_MANY_VALUES)
    return pydantic_core.from_json(data, allow_inf_nan=False)


def parse_json(data: str | bytes) -> Any:
    try:
        return load_json(data)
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


def progress_comment(fraction: float) -> bytes:
    """In a stream of events. OpenAI's clients pass over it."""
    return f": progress {fraction:.3f}\n\n".encode()


def event(data: dict[str, Any]) -> bytes:
    return b"data: " + pydantic_core.to_json(data) + b"\n\n"


def b64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def usage(last: Chunk) -> dict[str, Any]:
    inputs = last.num_input_tokens
    outputs = last.num_output_tokens
    return {"input_tokens": inputs, "output_tokens": outputs, "total_tokens": inputs + outputs}


def as_json(data: dict[str, Any]) -> Response:
    return Response(pydantic_core.to_json(data), media_type="application/json")
