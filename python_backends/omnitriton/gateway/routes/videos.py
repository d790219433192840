"""`/v1/videos`. A video is a job, which this gateway holds in memory."""

import asyncio
import io
import time
from contextlib import suppress
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import Query, Request, Response
from pydantic import BeforeValidator

from omnitriton.gateway import forms, serialization
from omnitriton.gateway.errors import ApiError, bad
from omnitriton.gateway.routes.images import ImageOptions, Picture
from omnitriton.gateway.serialization import new_id
from omnitriton.gateway.triton_client import Chunks, whole
from omnitriton.protocol.lazy import lazy
from omnitriton.sdk import Chunk

av = lazy("av")


router = serialization.router()

SAMPLING: tuple[str, ...] = ("seconds", "num_frames", "fps", "guidance_scale_2", "boundary_ratio")  # beside a picture's
SAMPLING += ("image_guidance_scale", "audio_guidance_scale", "audio_negative_prompt", "voice_guidance_scale")
KEPT_SECONDS = 3600  # past any of these three, the oldest finished jobs go
KEPT_JOBS = 1000
KEPT_BYTES = 2**30
REFUSAL_WAIT = 2.0  # seconds that making a job waits for its first step, or for Triton to refuse it


def _listed(given: Any) -> Any:
    return [each for each in (given if isinstance(given, list) else [given]) if each not in ("", b"")]


class Video(ImageOptions):
    input_reference: Annotated[list[Picture], BeforeValidator(_listed)] = []
    audio_reference: Annotated[list[bytes], BeforeValidator(_listed)] = []
    video: bytes | None = None
    mask: Picture | None = None
    seconds: float | None = None
    num_frames: int | None = None
    fps: int | None = None
    guidance_scale_2: float | None = None
    boundary_ratio: float | None = None
    image_guidance_scale: float | None = None
    audio_guidance_scale: float | None = None
    audio_negative_prompt: str | None = None
    voice_guidance_scale: float | None = None

    neutral = ImageOptions.neutral | {"n": (1, "1")}


class Job:
    def __init__(self, asked: Video, model: str, chunks: Chunks) -> None:
        self.id = new_id("video_")
        self.file = b""
        self.failure: ApiError | None = None
        self.answered = asyncio.Event()  # set at Triton's first answer
        self.shown: dict[str, Any] = {
            "id": self.id,
            "object": "video",
            "model": model,
            "prompt": asked.prompt,
            "status": "queued",
            "progress": 0,
            "created_at": int(time.time()),
            "size": asked.size or "auto",
            "seconds": f"{asked.seconds:g}" if asked.seconds else "auto",
        }
        self.task = asyncio.create_task(self._run(chunks))

    async def _run(self, chunks: Chunks) -> None:
        try:
            async for chunk in chunks:
                self.shown |= {"status": "in_progress", "progress": int(99 * (chunk.progress or 1))}
                self.answered.set()
            self.shown |= await asyncio.to_thread(_measured, chunk) | {"status": "completed", "progress": 100}
            self.file = chunk.video
        except ApiError as error:
            self.failure = error
            self.shown |= {"status": "failed", "error": error.error | {"code": error.code or error.error["type"]}}
        self.shown |= {"completed_at": int(time.time()), "expires_at": int(time.time()) + KEPT_SECONDS}
        self.answered.set()


def _measured(last: Chunk) -> dict[str, Any]:
    with av.open(io.BytesIO(last.video), "r") as container:
        stream = container.streams.video[0]
        seconds = (container.duration or 0) / av.time_base
        return {
            "size": f"{stream.codec_context.width}x{stream.codec_context.height}",
            "seconds": f"{seconds:.3g}",
            "finish_reason": last.finish_reason,
        }


class Jobs:
    def __init__(self) -> None:
        self._jobs: dict[str, Job] = {}

    def add(self, job: Job) -> None:
        self._jobs[job.id] = job
        job.task.add_done_callback(lambda _: self.all())

    def all(self) -> list[Job]:
        """Oldest first, once those past the limits have gone."""
        size = sum(len(job.file) for job in self._jobs.values())
        for job in [job for job in self._jobs.values() if job.task.done()]:
            if size > KEPT_BYTES or len(self._jobs) > KEPT_JOBS or job.shown.get("expires_at", 0) < time.time():
                size -= len(self._jobs.pop(job.id).file)
        return list(self._jobs.values())

    def find(self, name: str) -> Job:
        if not (job := next((job for job in self.all() if job.id == name), None)):
            raise ApiError(404, f"there is no video {name[:80]!r}", "video_id")
        return job

    def remove(self, name: str) -> None:
        self._jobs.pop(self.find(name).id).task.cancel()


async def _film(body: Video, state: Any) -> Chunks:
    fetcher = state.fetcher()
    options = {
        "image": [await fetcher.file(picture, "input_reference") for picture in body.input_reference],
        "mask": body.mask and await fetcher.file(body.mask, "mask"),
        "video": body.video,
        "audio": body.audio_reference,
        "sampling_parameters": body.sampling(*SAMPLING),
    }
    names = body.names | {"image": "input_reference", "audio": "audio_reference"}
    return state.triton.stream("video", lambda client: client.film(body.prompt, **options), names)


@router.post("/videos/sync", openapi_extra=forms.described(Video))
async def create_and_wait(request: Request) -> Response:
    """vLLM-Omni's route. The reply is the file, and no job is kept."""
    body = await forms.read(request, Video)
    model = await request.app.state.triton.serving("video", body.model)
    started = time.monotonic()
    last = await whole(await _film(body, request.app.state))
    headers = {
        "x-model": quote(model),
        "x-inference-time-s": f"{time.monotonic() - started:.3f}",
        "x-finish-reason": str(last.finish_reason),
    }
    return Response(last.video, headers=headers, media_type="video/mp4")


@router.post("/videos", openapi_extra=forms.described(Video))
async def create(request: Request) -> dict[str, Any]:
    body = await forms.read(request, Video)
    state = request.app.state
    model = await state.triton.serving("video", body.model)
    job = Job(body, model, await _film(body, state))
    try:
        with suppress(asyncio.TimeoutError):
            async with asyncio.timeout(REFUSAL_WAIT):
                await job.answered.wait()
    except asyncio.CancelledError:  # a hang-up, so nobody knows the job's id
        job.task.cancel()
        raise
    if job.failure:
        raise job.failure
    state.jobs.add(job)
    return job.shown


@router.get("/videos")
async def listing(
    request: Request,
    after: str | None = None,
    limit: Annotated[int, Query(ge=0)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> dict[str, Any]:
    jobs = request.app.state.jobs.all()[:: 1 if order == "asc" else -1]
    jobs = jobs[jobs.index(request.app.state.jobs.find(after)) + 1 :] if after else jobs
    return {"object": "list", "data": [job.shown for job in jobs[:limit]], "has_more": len(jobs) > limit}


@router.get("/videos/{name}")
async def retrieve(name: str, request: Request) -> dict[str, Any]:
    return request.app.state.jobs.find(name).shown


@router.get("/videos/{name}/content")
async def content(name: str, request: Request, variant: Literal["video"] = "video") -> Response:
    job = request.app.state.jobs.find(name)
    if not job.file:
        raise bad("video_id", f"the video is {job.shown['status'].replace('_', ' ')}, and has no content")
    return Response(job.file, media_type="video/mp4")


@router.delete("/videos/{name}")
async def delete(name: str, request: Request) -> dict[str, Any]:
    request.app.state.jobs.remove(name)
    return {"id": name, "object": "video.deleted", "deleted": True}
