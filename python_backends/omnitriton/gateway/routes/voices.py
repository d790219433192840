"""`/v1/audio/voices`, in a form that OpenAI's package, Open WebUI and vLLM-Omni's scripts can each read."""

import time
from typing import Any

from fastapi import Request

from omnitriton.gateway import forms, serialization
from omnitriton.gateway.errors import ApiError
from omnitriton.gateway.serialization import Body
from omnitriton.media.voice_store import canonical

router = serialization.router()


class NewVoice(Body):
    name: str
    audio_sample: bytes
    ref_text: str | None = None

    passed_over = Body.passed_over | {"consent", "speaker_description"}


@router.get("/audio/voices")
async def voices(request: Request) -> dict[str, Any]:
    listed = await request.app.state.triton.ask(lambda client: client.voices(), {})
    return {"voices": [{"id": voice["name"], **voice} for voice in listed]}


@router.post("/audio/voices", openapi_extra=forms.described(NewVoice))
async def add(request: Request) -> dict[str, Any]:
    body = await forms.read(request, NewVoice)
    names = {"ref_audio": "audio_sample", "action": "model"}
    await request.app.state.triton.serving("speech", body.model)
    await request.app.state.triton.ask(
        lambda client: client.add_voice(body.name, body.audio_sample, body.ref_text), names
    )
    name = canonical(body.name)
    voice = {"id": name, "name": name, "object": "audio.voice", "created_at": int(time.time())}
    return voice | {"success": True, "voice": voice}


@router.delete("/audio/voices/{name}")
async def remove(name: str, request: Request) -> dict[str, Any]:
    try:
        await request.app.state.triton.ask(lambda client: client.remove_voice(name), {})
    except ApiError as error:
        error.status_code = 404 if error.param == "name" else error.status_code
        raise
    return {"id": canonical(name), "deleted": True, "success": True}


@router.get("/audio/models")
async def models(request: Request) -> dict[str, Any]:
    return {"models": [{"id": await request.app.state.triton.serving("speech", None)}]}
