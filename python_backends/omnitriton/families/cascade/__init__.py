"""The cascade: Whisper hears, a Llama- or Qwen-style chat model thinks, and a Piper voice speaks."""

from omnitriton.errors import SetupError
from omnitriton.families.cascade.voices import Voice, find_voice
from omnitriton.families.checkpoint import Checkpoint
from omnitriton.families.family import Family
from omnitriton.messages import Capabilities
from omnitriton.settings import Settings
from omnitriton.worker import Worker


class Cascade(Family):
    """The checkpoint is the chat model. `--load-format dummy` applies to it alone."""

    model_types = ("llama", "qwen2", "qwen3", "qwen3_moe")

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        voices = [find_voice(name.strip()) for name in settings.piper_voices.split(",") if name.strip()]
        self.voices: dict[str, Voice] = {voice.name: voice for voice in voices}
        if not voices or len(self.voices) < len(voices):
            raise SetupError("piper_voices: expected one voice or more, each with a different name")
        self.capabilities = Capabilities(
            "cascade", settings.model, ["text", "audio"], ["text", "audio"], [*self.voices]
        )

    def download(self) -> None:
        super().download()
        Checkpoint(self.settings.transcriber).weight_files()

    def encoder(self) -> Worker:
        from omnitriton.families.cascade.hearing import CascadeEncoder

        return CascadeEncoder(self, next(iter(self.voices.values())).language)

    def thinker(self) -> Worker:
        from omnitriton.families.cascade.thinking import thinker

        return thinker(self)

    def talker(self) -> Worker:
        from omnitriton.families.cascade.talker import PiperTalker

        return PiperTalker(self.voices, self.capabilities)

    def code2wav(self) -> Worker:
        from omnitriton.families.cascade.code2wav import PiperVocoder

        return PiperVocoder(self.voices)
