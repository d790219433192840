"""Every failure, in OpenAI's error shape."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse

from omnitriton.sdk import wire
from omnitriton.sdk.results import BUSY, OmnitritonError, Unreachable

logger = logging.getLogger(__name__)

CODES = {401: "invalid_api_key", 413: "request_too_large", 429: "rate_limit_exceeded"}
OVER_CONTEXT = "context_length_exceeded"
# Triton's streams carry an error's text without its code. Only a refusal starts with a field's name.
REFUSAL = re.compile(r"(?:sampling_parameters\.)?([a-z_][\w.\[\]]*): (.*?)(?: - at `\$\.([\w.]+).*`)?", re.DOTALL)
TOO_LONG = "and the context holds"  # in its refusal of a prompt that does not fit


class ApiError(HTTPException):
    def __init__(self, status: int, problem: str, param: str | None = None, code: str | None = None) -> None:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
        super().__init__(status, f"{param}: {problem}" if param else problem, headers.get(status))
        self.problem = problem
        self.param = param
        self.code = code or CODES.get(status)

    @property
    def error(self) -> dict[str, Any]:
        kind = "server_error" if self.status_code >= 500 else "invalid_request_error"
        return {"message": self.detail, "type": kind, "param": self.param, "code": self.code}

    def response(self) -> JSONResponse:
        return JSONResponse({"error": self.error}, self.status_code, self.headers)


def bad(param: str | None, problem: str) -> ApiError:
    return ApiError(400, problem, param)


def from_triton(error: OmnitritonError, names: Mapping[str, str]) -> ApiError:
    """`names` has the route's own name for each Triton field that it calls something else."""
    if str(error).startswith(BUSY):
        return ApiError(429, str(error))
    if refusal := REFUSAL.fullmatch(str(error)):
        field = refusal[3] if refusal[3] and refusal[1] == "sampling_parameters" else refusal[1]
        problem = refusal[2] if field != refusal[1] else str(error).partition(": ")[2]
        return ApiError(400, problem, names.get(field, field), OVER_CONTEXT if TOO_LONG in problem else None)
    return ApiError(503 if isinstance(error, Unreachable) else 500, str(error))


def from_validation(problems: Sequence[Any]) -> ApiError:
    """The first of pydantic's complaints."""
    first = problems[0]
    # A union puts its members' names, such as `list[str]`, in the path.
    path = [part for part in first["loc"] if re.fullmatch(r"(?!(query|str|int)$)[a-z0-9_]\w*", str(part))]
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")
    if first["type"] == "extra_forbidden":
        return bad(param, "this server does not take that field")
    return bad(param or None, first["msg"].removeprefix("Value error, "))


async def handle(_: HTTPConnection, error: Exception) -> JSONResponse:
    """Starlette raises any other kind of exception again afterwards, and uvicorn logs its traceback."""
    if isinstance(error, ApiError):
        if error.status_code == 500:
            logger.error("request %s failed: %s", wire.REQUEST_ID.get(), error.detail)
        return error.response()
    if isinstance(error, RequestValidationError):
        return from_validation(error.errors()).response()
    if isinstance(error, HTTPException):
        return JSONResponse(
            {"error": ApiError(error.status_code, error.detail).error}, error.status_code, error.headers
        )
    return ApiError(500, f"the gateway failed: {type(error).__name__}").response()
