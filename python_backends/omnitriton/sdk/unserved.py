"""A built repository lacks the models that its checkpoints do not use. Triton says only that it does not know them."""

import re
from typing import Any

from omnitriton.protocol.errors import NO_IMAGE_MODEL, ONLY_AN_IMAGE_MODEL, serves
from omnitriton.sdk.results import OmnitritonError

UNKNOWN_MODEL = re.compile(r"Request for unknown model: '(.*)' is not found")
MEDIA = ("image", "video")


class Unserved(OmnitritonError):
    """The server's checkpoints cannot do that."""


def missing_front(error: OmnitritonError, prefix: str) -> str | None:
    """The front whose model Triton does not know, if that is the error."""
    found = UNKNOWN_MODEL.search(str(error))
    model = found[1].removeprefix(prefix) if found else None
    return {"speech_live": "speech", "voices": "speech", "status": None}.get(model or "", model)


def refusal(front: str, status: dict[str, Any]) -> Unserved | None:
    """As a whole repository words it. None if the status does not explain why the front is missing."""
    if not status["healthy"] or front in status["fronts"]:
        return None
    return Unserved(f"model: {_reason(front, status)}")


def _reason(front: str, status: dict[str, Any]) -> str:
    fronts = [each for each in status["fronts"] if each not in MEDIA]
    if front in MEDIA:
        other = "image" if front == "video" else "video"
        return f"{status['drawing']['model']} makes no {front}: call {other}" if status["drawing"] else NO_IMAGE_MODEL
    if not fronts:
        return ONLY_AN_IMAGE_MODEL
    if fronts == ["transcribe"]:
        return f"{status['model']} only transcribes: call transcribe, or make it the transcriber of a chat model"
    if front == "speech":
        return f"{status['model']} cannot speak{serves(status['fronts'])}"
    if "chat" in fronts:
        return f"{status['model']} does not transcribe{serves(status['fronts'])}"
    return f"{status['model']} only speaks: call speech, or serve a chat model before it"
