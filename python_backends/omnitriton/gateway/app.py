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
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from omnitriton import __version__
from omnitriton.gateway import audio_formats, errors, origins, realtime, responses
from omnitriton.gateway.client_secrets import ClientSecrets
from omnitriton.gateway.client_slots import ClientSlots
from omnitriton.gateway.media_fetcher import Fetcher
from omnitriton.gateway.metrics import Metrics
from omnitriton.gateway.middleware import Middleware
from omnitriton.gateway.responses.memory import Memory
from omnitriton.gateway.routes import chat, images, speech, speech_stream, transcription, videos, voices
from omnitriton.gateway.triton_client import TritonClient
from omnitriton.media import vad
from omnitriton.protocol.tracing import open_tracer

MAX_BODY_BYTES = 128 * 2**20
CAPABILITIES = (
    "fronts",
    "inputs",
    "outputs",
    "speech_inputs",
    "languages",
    "transcriber",
    "drawing",
    "native_sample_rate",
)
PAGE = Path(__file__).with_name("playground")
OWN_FILES_ONLY = "default-src 'self'; img-src 'self' data: blob:; media-src blob:; frame-ancestors 'none'"
REVALIDATED = {"cache-control": "no-cache"}  # or after an upgrade a browser would mix old modules with new
CORS: dict[str, Any] = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": ["*"]}

router = APIRouter()


class _PageFiles(StaticFiles):
    def file_response(self, *arguments: Any, **named: Any) -> Response:
        response = super().file_response(*arguments, **named)
        response.headers.update(REVALIDATED)
        return response


def create_app(
    triton_urls: str | Sequence[str],
    *,
    api_key: str | None = None,
    allowed_media_domains: Sequence[str] = (),
    prefix: str = "",
    max_body_bytes: int = MAX_BODY_BYTES,
    allowed_origins: Sequence[str] = (),
    max_streams_per_client: int | None = None,
) -> FastAPI:
    """Whoever runs Triton sets `app.state.warm`. While it is false, open streams go on and new ones get a 503."""
    metrics = Metrics()
    urls = [triton_urls] if isinstance(triton_urls, str) else triton_urls
    triton = TritonClient(urls, prefix, metrics, ClientSlots(max_streams_per_client))
    app = FastAPI(title="omnitriton", version=__version__, lifespan=_running, docs_url=None, redoc_url=None)
    app.state.warm = False
    app.state.trouble = None  # why it is not warm, if a fault is the cause
    app.state.started = int(time.time())
    app.state.triton = triton
    app.state.metrics = metrics
    app.state.tracer = open_tracer()
    app.state.max_body_bytes = max_body_bytes
    app.state.fetcher = partial(Fetcher, allowed_media_domains, max_body_bytes)
    app.state.transcripts = {}
    app.state.client_secrets = ClientSecrets(api_key)
    app.state.responses = Memory(2 * max_body_bytes)
    app.state.jobs = videos.Jobs()
    allowed = origins.as_sent(allowed_origins)
    app.add_middleware(Middleware, api_key=api_key, max_body_bytes=max_body_bytes, allowed_origins=allowed)
    if allowed:  # added last, so it is outermost: a preflight has no key, and a page must be able to read a refusal
        app.add_middleware(CORSMiddleware, allow_origins=allowed, **CORS)
    for kind in (HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, errors.handle)
    for routes in (speech, chat, responses, transcription, voices, speech_stream, realtime, images, videos):
        app.include_router(routes.router)
    app.include_router(router)
    app.mount("/playground", _PageFiles(directory=PAGE))
    return app


@asynccontextmanager
async def _running(app: FastAPI) -> AsyncIterator[None]:
    for load in (audio_formats.load_codecs, vad.load_model):  # so that no request waits for them
        with suppress(ImportError):
            load()
    async with app.state.triton.balancer.connected():
        yield
    app.state.tracer.close()


@router.get("/")
async def playground() -> FileResponse:
    return FileResponse(PAGE / "index.html", headers={"content-security-policy": OWN_FILES_ONLY} | REVALIDATED)


@router.get("/health")
async def health(request: Request) -> JSONResponse:
    """200 only when a server's stages are all warm and alive."""
    state = request.app.state
    cold = state.trouble or "the server is starting or stopping"
    error = await state.triton.balancer.health_error() if state.warm else cold
    if error:
        return JSONResponse({"healthy": False, "error": error}, 503)
    return JSONResponse({"healthy": True})


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    text = prometheus_client.generate_latest(request.app.state.metrics.registry)
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


@router.get("/v1/models")
async def models(request: Request) -> dict[str, Any]:
    state = request.app.state
    return {"object": "list", "data": [await _describe(name, state) for name in await state.triton.models()]}


@router.get("/v1/models/{name:path}")
async def model(name: str, request: Request) -> dict[str, Any]:
    await request.app.state.triton.check_name(name)
    return await _describe(name, request.app.state)


async def _describe(name: str, state: Any) -> dict[str, Any]:
    status = await state.triton.status()
    capabilities = {key: status.get(key) for key in CAPABILITIES}
    return {"id": name, "object": "model", "created": state.started, "owned_by": "omnitriton", "server": capabilities}
