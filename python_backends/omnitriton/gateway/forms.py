"""Multipart bodies, read into the same models as JSON ones."""

from typing import Any, get_origin

from fastapi import Request
from starlette.datastructures import UploadFile

from omnitriton.gateway.serialization import Shape, is_json, parse, read_json
from omnitriton.protocol.counts import MOST_ENTRIES


async def read(request: Request, shape: type[Shape]) -> Shape:
    """A file becomes its bytes, and `name[]` is `name`. A JSON body is taken too."""
    if is_json(request):
        return await read_json(request, shape)
    lists = {name for name, field in shape.model_fields.items() if get_origin(field.annotation) is list}
    fields: dict[str, Any] = {}
    limit = request.app.state.max_body_bytes
    async with request.form(max_files=MOST_ENTRIES, max_fields=MOST_ENTRIES, max_part_size=limit) as form:
        for key, given in form.multi_items():
            name = key.removesuffix("[]")
            value = await given.read() if isinstance(given, UploadFile) else given
            fields[name] = [*fields.get(name, ()), value] if name in lists else value
    return parse(shape, fields)


def described(shape: type[Shape]) -> dict[str, Any]:
    """For a route's `openapi_extra`."""
    return {
        "requestBody": {"required": True, "content": {"multipart/form-data": {"schema": shape.model_json_schema()}}}
    }
