"""Which family a stage belongs to. A stage whose line has no checkpoint imports none, and so starts at once."""

from typing import TYPE_CHECKING, Protocol

from omnitriton.engine.memory import Need
from omnitriton.errors import RequestError, SetupError
from omnitriton.messages import Capabilities
from omnitriton.settings import Settings
from omnitriton.topology import LINE_OF
from omnitriton.worker import Worker

if TYPE_CHECKING:
    from omnitriton.layers.device import Device

ABSENT = {
    "model": "this server has only an image model: serve a chat or speech model beside it",
    "image_model": "this server has no image or video model: give omnitriton serve one, or set OMNITRITON_IMAGE_MODEL",
}


class Served(Protocol):
    @property
    def capabilities(self) -> Capabilities: ...

    def download(self) -> None: ...

    def needs(self, device: "Device") -> dict[str, Need]: ...

    def worker(self, stage: str) -> Worker: ...


class Vacant(Worker):
    """Stands in for both the family and its workers."""

    capabilities = Capabilities(family="", model="", fronts=[], inputs=[], outputs=[], voices=[])

    def __init__(self, line: str) -> None:
        self._line = line

    def download(self) -> None:
        pass

    def needs(self, device: "Device") -> dict[str, Need]:
        return {}

    def worker(self, stage: str) -> Worker:
        return self

    def refusal(self) -> RequestError:
        return RequestError("model", ABSENT[self._line])


def family_of(stage: str, settings: Settings) -> Served:
    """With the stage's own settings in force."""
    if stage not in LINE_OF:
        raise SetupError(f"stage: expected one of {', '.join(LINE_OF)}, not {stage!r}")
    settings = settings.of(stage)
    if not getattr(settings, line := LINE_OF[stage]):
        return Vacant(line)
    from omnitriton import families
    from omnitriton.families import drawing

    return drawing.load(settings) if line == "image_model" else families.load(settings)
