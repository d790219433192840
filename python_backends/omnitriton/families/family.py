"""What a family gives the stages."""

from typing import ClassVar

from omnitriton.errors import RequestError, SetupError
from omnitriton.families.checkpoint import Checkpoint
from omnitriton.messages import Capabilities, Speech
from omnitriton.settings import Settings
from omnitriton.topology import STAGES
from omnitriton.worker import Worker

SPEECH_OPTIONS = ("instructions", "language", "ref_audio", "ref_text", "speaker_embedding")


class Family:
    """A stage that the family has no use for keeps the default worker, which refuses every stream."""

    model_types: ClassVar[tuple[str, ...]]
    capabilities: Capabilities

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        self.settings, self.checkpoint = settings, checkpoint

    def download(self) -> None:
        """Fetches whatever the stages will read, so that a launcher can show progress and fail early."""
        self.checkpoint.weight_files()

    def worker(self, stage: str) -> Worker:
        if stage not in STAGES:
            raise SetupError(f"stage: expected one of {', '.join(STAGES)}, not {stage!r}")
        return getattr(self, stage)()

    def encoder(self) -> Worker:
        return Refusal(f"{self.settings.model} takes no conversation or audio")

    def thinker(self) -> Worker:
        return Refusal(f"{self.settings.model} writes no text")

    def talker(self) -> Worker:
        return Refusal(f"{self.settings.model} cannot speak")

    def code2wav(self) -> Worker:
        return Refusal(f"{self.settings.model} cannot speak")


class Refusal(Worker):
    def __init__(self, reason: str) -> None:
        self._reason = reason

    def refusal(self) -> RequestError:
        return RequestError("model", self._reason)


def pick_voice(capabilities: Capabilities, voice: str | None) -> str:
    name = voice.strip().lower() if voice else capabilities.voices[0]
    if name not in capabilities.voices:
        raise RequestError("voice", f"there is no voice {name[:80]!r}; choose from {', '.join(capabilities.voices)}")
    return name


def refuse_speech_options(capabilities: Capabilities, speech: Speech) -> None:
    for option in SPEECH_OPTIONS:
        if getattr(speech, option):
            raise RequestError(option, f"the {capabilities.family} family does not take this input")
