"""Piper voices, the speaking half of the default cascade."""

from omnitriton.families.base import Family, StageSpec
from omnitriton.families.piper.voices import find_voice
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.lazy import lazy
from omnitriton.protocol.messages import Capabilities
from omnitriton.protocol.settings import Settings


class Piper(Family):
    """The speaking half of the default cascade. It runs on the CPU."""

    stages = {
        "talker": StageSpec(lazy("omnitriton.families.piper.talker:PiperTalker")),
        "code2wav": StageSpec(lazy("omnitriton.families.piper.code2wav:PiperVocoder")),
    }

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        found = [find_voice(name.strip()) for name in settings.piper_voices.split(",") if name.strip()]
        self.files = {voice.name: voice for voice in found}
        if not found or len(self.files) < len(found):
            raise SetupError("piper_voices: expected one voice or more, each with a different name")
        self.language = found[0].language
        self.presets = {voice.name: voice.preset for voice in found if voice.language == self.language}
        self.capabilities = Capabilities(
            family="Piper",
            model=settings.model,
            fronts=["speech", "speech_live"],
            inputs=["text"],
            outputs=["audio"],
            voices=[*self.files],
            languages=sorted({voice.language for voice in found}),
            sample_rate=found[0].rate,
        )

    def download(self) -> None:
        """Finding the voices did that."""
