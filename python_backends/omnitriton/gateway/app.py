"""The gateway's routes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from omnitriton import __version__
from omnitriton.client import AsyncClient, OmnitritonError


def create_app(triton_url: str) -> FastAPI:
    """Whoever warms the server sets `app.state.warm`."""

    @asynccontextmanager
    async def connect(app: FastAPI) -> AsyncIterator[None]:
        async with AsyncClient(triton_url, timeout=5) as app.state.triton:
            yield

    app = FastAPI(title="omnitriton", version=__version__, lifespan=connect, docs_url=None, redoc_url=None)
    app.state.warm = False

    @app.get("/health")
    async def health(request: Request) -> JSONResponse:
        """200 only when every stage is warm and alive."""
        if not request.app.state.warm:
            return JSONResponse({"healthy": False, "error": "the models are loading"}, 503)
        try:
            status = await request.app.state.triton.status()
        except OmnitritonError as error:
            status = {"healthy": False, "error": str(error)}
        if status["healthy"]:
            return JSONResponse({"healthy": True})
        return JSONResponse({"healthy": False, "error": status["error"]}, 503)

    return app
