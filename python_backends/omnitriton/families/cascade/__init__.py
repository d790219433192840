"""The cascade: Whisper hears, a Llama- or Qwen-style chat model thinks, and Piper or any speech family speaks."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from omnitriton.engine.memory import Need
from omnitriton.errors import SetupError
from omnitriton.families.cascade.voices import Piper
from omnitriton.families.checkpoint import Checkpoint
from omnitriton.families.family import Family
from omnitriton.settings import Settings
from omnitriton.worker import Worker

if TYPE_CHECKING:
    from omnitriton.layers.device import Device


class Cascade(Family):
    """The checkpoint is the chat model. `--load-format dummy` does not apply to Whisper or Piper."""

    model_types = ("llama", "qwen2", "qwen3", "qwen3_moe")

    def __init__(self, settings: Settings, checkpoint: Checkpoint, speaker: Family | None = None) -> None:
        super().__init__(settings, checkpoint)
        if speaker and (isinstance(speaker, Cascade) or "speech_live" not in speaker.capabilities.fronts):
            raise SetupError(f"{speaker.settings.model} is not a speech model")
        if speaker and speaker.capabilities.thinker_reads:
            raise SetupError(f"{speaker.settings.model} speaks only for its own thinker: serve it alone")
        self.speaker = speaker or Piper(settings, checkpoint)
        self.speaker.whole = self
        self.capabilities = replace(
            self.speaker.capabilities,
            family="cascade",
            model=settings.model,
            fronts=["chat", "transcribe", "speech", "speech_live"],
            inputs=["text", "audio"],
            outputs=["text", "audio"],
        )

    def download(self) -> None:
        super().download()
        self.speaker.download()
        Checkpoint(self.settings.transcriber).weight_files()

    def needs(self, device: "Device") -> dict[str, Need]:
        from omnitriton.families.cascade.thinking import needs

        return self.speaker.needs(device) | needs(self, device)

    def encoder(self) -> Worker:
        from omnitriton.families.cascade.hearing import CascadeEncoder

        return CascadeEncoder(self, self.speaker if isinstance(self.speaker, Piper) else None)

    def thinker(self) -> Worker:
        from omnitriton.families.cascade.thinking import thinker

        return thinker(self)

    def talker(self) -> Worker:
        return self.speaker.talker()

    def code2wav(self) -> Worker:
        return self.speaker.code2wav()
