"""`/v1/images/generations` and `/v1/images/edits`."""

import asyncio
import io
import time
from typing import Annotated, Any, Literal

from fastapi import Request, Response
from PIL import Image
from pydantic import BeforeValidator, Field

from omnitriton.gateway import forms, serialization
from omnitriton.gateway.errors import bad
from omnitriton.gateway.serialization import SSE, Body, Pieces, as_json, b64, event, merged, progress_comment, usage
from omnitriton.gateway.streaming import Streamed
from omnitriton.gateway.triton_client import Chunks, whole
from omnitriton.sdk import Chunk

router = serialization.router()

SAMPLING = (
    "seed",
    "negative_prompt",
    "num_inference_steps",
    "guidance_scale",
    "true_cfg_scale",
    "flow_shift",
    "strength",
)


def _from_form(given: Any) -> Any:
    return serialization.load_json(given) if isinstance(given, str) else given


def _reference(given: Any) -> Any:
    return given.get("image_url") if isinstance(given, dict) else given


# An uploaded file; or a URL, bare or as {"image_url": URL}.
Picture = Annotated[bytes | str, BeforeValidator(_reference)]


class ImageOptions(Body):
    """What pictures and videos share."""

    prompt: str
    size: Annotated[str, Field(pattern=r"^[0-9]{1,6}x[0-9]{1,6}$")] | None = None
    width: int | None = None
    height: int | None = None
    seed: int | None = None
    negative_prompt: str | None = None
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    true_cfg_scale: float | None = None
    flow_shift: float | None = None
    strength: float | None = None
    lora: str | None = None
    lora_scale: float | None = None
    sampling_parameters: Annotated[dict[str, Any], BeforeValidator(_from_form)] = {}

    neutral = {"size": ("auto",)}

    def sampling(self, *more: str) -> dict[str, Any]:
        size = dict(zip(("width", "height"), map(int, self.size.split("x")), strict=True)) if self.size else {}
        return merged(
            self.sampling_parameters, size | self.pick(*SAMPLING, "width", "height", "lora", "lora_scale", *more)
        )

    @property
    def names(self) -> dict[str, str]:
        return {"text_input": "prompt"} | ({"width": "size", "height": "size"} if self.size else {})


class Generation(ImageOptions):
    n: int | None = None
    image_guidance_scale: float | None = None
    ar_guidance_scale: float | None = None
    bot_task: str | None = None
    response_format: Literal["b64_json"] = "b64_json"
    output_format: Literal["png", "jpeg", "jpg", "webp"] = "png"
    output_compression: Annotated[int, Field(ge=0, le=100)] = 100
    stream: bool = False

    passed_over = Body.passed_over | {"moderation", "style"}
    neutral = ImageOptions.neutral | {
        "quality": ("auto", "standard"),
        "background": ("auto", "opaque"),
        "partial_images": (0, "0"),
    }

    @property
    def format(self) -> str:
        return self.output_format.replace("jpg", "jpeg")


class Edit(Generation):
    image: list[Picture] = []
    images: list[Picture] = []
    mask: Picture | None = None
    mask_image: Picture | None = None


@router.post("/images/generations")
async def generate(body: Generation, request: Request) -> Response:
    return await _generate(body, request.app.state, "image_generation")


@router.post("/images/edits", openapi_extra=forms.described(Edit))
async def edit(request: Request) -> Response:
    body = await forms.read(request, Edit)
    fetcher = request.app.state.fetcher()
    pictures = [await fetcher.file(picture, "image") for picture in body.image + body.images]
    if not pictures:
        raise bad("image", "an edit needs a picture")
    given = body.mask or body.mask_image
    mask = await fetcher.file(given, "mask") if given else None
    return await _generate(body, request.app.state, "image_edit", image=pictures, mask=mask)


async def _generate(body: Generation, state: Any, kind: str, **files: Any) -> Response:
    await state.triton.serving("image", body.model)
    options = files | {
        "sampling_parameters": body.sampling("n", "image_guidance_scale", "ar_guidance_scale", "bot_task")
    }
    chunks = state.triton.stream("image", lambda client: client.draw(body.prompt, **options), body.names)
    if body.stream:
        return Streamed(_events(chunks, body, kind), SSE)
    pictures, about = await asyncio.to_thread(_result, await whole(chunks), body)
    return as_json({"created": int(time.time()), "data": pictures, **about})


async def _events(chunks: Chunks, body: Generation, kind: str) -> Pieces:
    seen = []
    async for chunk in chunks:
        seen.append(chunk)
        if not chunk.images:
            yield progress_comment(chunk.progress or 0)
            continue
        pictures, about = await asyncio.to_thread(_result, Chunk.join(seen), body)
        about |= {"type": f"{kind}.completed", "created_at": int(time.time()), "quality": "auto"}
        for picture in pictures:
            yield event(picture | about)


def _result(last: Chunk, body: Generation) -> tuple[list[dict[str, str]], dict[str, Any]]:
    width, height = Image.open(io.BytesIO(last.images[0])).size
    counts = usage(last) | {"input_tokens_details": {"text_tokens": last.num_input_tokens, "image_tokens": 0}}
    about = {"size": f"{width}x{height}", "output_format": body.format, "background": "opaque", "usage": counts}
    revised = {"revised_prompt": last.text} if last.text else {}
    pictures = [{"b64_json": b64(_converted(png, body)), **revised} for png in last.images]
    return pictures, about | {"finish_reason": last.finish_reason}


def _converted(png: bytes, body: Generation) -> bytes:
    if body.format == "png":
        return png
    file = io.BytesIO()
    Image.open(io.BytesIO(png)).convert("RGB").save(file, body.format, quality=body.output_compression)
    return file.getvalue()
