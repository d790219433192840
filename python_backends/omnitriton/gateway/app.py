"""The gateway, put together."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import prometheus_client
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from omnitriton import __version__
from omnitriton.gateway import chat, encoding, errors, images, live, realtime, speech, transcription, videos, voices
from omnitriton.gateway.edge import Edge
from omnitriton.gateway.fetching import Fetcher
from omnitriton.gateway.metrics import Metrics
from omnitriton.gateway.realtime import listening
from omnitriton.gateway.tritons import Tritons

MAX_BODY_BYTES = 128 * 2**20
ABILITIES = ("fronts", "inputs", "outputs", "speech_inputs", "languages", "drawing")
PAGE = Path(__file__).with_name("playground")
OWN_FILES_ONLY = "default-src 'self'; img-src 'self' data: blob:; media-src blob:; frame-ancestors 'none'"

router = APIRouter()


def create_app(
    triton_urls: str | Sequence[str],
    *,
    api_key: str | None = None,
    allowed_media_domains: Sequence[str] = (),
    prefix: str = "",
    max_body_bytes: int = MAX_BODY_BYTES,
) -> FastAPI:
    """Whoever runs Triton sets `app.state.warm`. While it is false, open streams go on and new ones get a 503."""
    metrics = Metrics()
    tritons = Tritons([triton_urls] if isinstance(triton_urls, str) else triton_urls, prefix, metrics)
    app = FastAPI(title="omnitriton", version=__version__, lifespan=_running, docs_url=None, redoc_url=None)
    app.state.warm, app.state.started = False, int(time.time())
    app.state.tritons, app.state.metrics, app.state.max_body_bytes = tritons, metrics, max_body_bytes
    app.state.fetcher = partial(Fetcher, allowed_media_domains, max_body_bytes)
    app.state.transcripts, app.state.jobs = {}, videos.Jobs()
    app.add_middleware(Edge, api_key=api_key, max_body_bytes=max_body_bytes)
    for kind in (HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, errors.handle)
    for routes in (speech, chat, transcription, voices, live, realtime, images, videos):
        app.include_router(routes.router)
    app.include_router(router)
    app.mount("/playground", StaticFiles(directory=PAGE))
    return app


@asynccontextmanager
async def _running(app: FastAPI) -> AsyncIterator[None]:
    for load in (encoding.load_codecs, listening.load_model):  # so that no request waits for them
        with suppress(ImportError):
            load()
    async with app.state.tritons.fleet.connected():
        yield


@router.get("/")
async def playground() -> FileResponse:
    return FileResponse(PAGE / "index.html", headers={"content-security-policy": OWN_FILES_ONLY})


@router.get("/health")
async def health(request: Request) -> JSONResponse:
    """200 only when a server's stages are all warm and alive."""
    state = request.app.state
    if error := await state.tritons.fleet.trouble() if state.warm else "the server is starting or stopping":
        return JSONResponse({"healthy": False, "error": error}, 503)
    return JSONResponse({"healthy": True})


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    text = prometheus_client.generate_latest(request.app.state.metrics.registry)
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


@router.get("/v1/models")
async def models(request: Request) -> dict[str, Any]:
    state = request.app.state
    return {"object": "list", "data": [await _describe(name, state) for name in await state.tritons.models()]}


@router.get("/v1/models/{name:path}")
async def model(name: str, request: Request) -> dict[str, Any]:
    await request.app.state.tritons.check_name(name)
    return await _describe(name, request.app.state)


async def _describe(name: str, state: Any) -> dict[str, Any]:
    status = await state.tritons.status()
    able = {key: status.get(key) for key in ABILITIES}
    return {"id": name, "object": "model", "created": state.started, "owned_by": "omnitriton", "server": able}
