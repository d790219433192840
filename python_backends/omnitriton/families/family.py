"""What a family gives the stages."""

from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

from omnitriton.engine import memory
from omnitriton.errors import RequestError, SetupError
from omnitriton.families.checkpoint import Checkpoint
from omnitriton.families.voice_book import VoiceBook
from omnitriton.messages import Capabilities, Speech
from omnitriton.settings import Settings
from omnitriton.topology import STAGES
from omnitriton.worker import Worker

if TYPE_CHECKING:
    from omnitriton.layers.device import Device

SPEECH_INPUTS = ("instructions", "language", "ref_audio", "ref_text", "speaker_embedding")


class Family:
    """A stage that the family has no use for keeps the default worker, which refuses every stream."""

    model_types: ClassVar[tuple[str, ...]] = ()
    capabilities: Capabilities

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        try:
            return checkpoint.json("config.json").get("model_type") in cls.model_types
        except SetupError:  # another family may need no config.json
            return False

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        self.settings, self.checkpoint = settings, checkpoint
        self.whole = self  # or the cascade that this family speaks for, and shares a card with

    @cached_property
    def voices(self) -> VoiceBook:
        return VoiceBook(self.capabilities, self.settings)

    def download(self) -> None:
        """Fetches whatever the stages will read, so that a launcher can show progress and fail early."""
        self.checkpoint.weight_files()

    def needs(self, device: "Device") -> dict[str, memory.Need]:
        """Of each stage that runs on the device."""
        return {}

    def cache_bytes(self, stage: str, device: "Device") -> int:
        from omnitriton import cards

        return cards.cache_bytes(stage, self.whole.settings)

    def check_speech(self, speech: Speech) -> None:
        for name in SPEECH_INPUTS:
            if getattr(speech, name) and name not in self.capabilities.speech_inputs:
                raise RequestError(name, f"this {self.capabilities.family} checkpoint does not take that input")

    def worker(self, stage: str) -> Worker:
        if stage not in STAGES:
            raise SetupError(f"stage: expected one of {', '.join(STAGES)}, not {stage!r}")
        return getattr(self, stage)()

    def encoder(self) -> Worker:
        return Refusal(f"{self.settings.model} only speaks: call speech, or serve a chat model before it")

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
