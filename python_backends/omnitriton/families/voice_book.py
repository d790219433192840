"""What a request's `voice` means: an alias, a preset, a cloned voice, or one of OpenAI's names."""

from omnitriton.errors import RequestError
from omnitriton.messages import Capabilities
from omnitriton.settings import Settings
from omnitriton.voice_store import VoiceStore, canonical

OPENAI_VOICES = (
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"),
    *("marin", "nova", "onyx", "sage", "shimmer", "verse"),
)


class VoiceBook:
    def __init__(self, capabilities: Capabilities, settings: Settings) -> None:
        self.presets, self.store = capabilities.voices, VoiceStore(settings.voice_folder)
        self._clones = "ref_audio" in capabilities.speech_inputs
        self._aliases = {canonical(alias): canonical(target) for alias, target in settings.aliases.items()}

    def resolve(self, voice: str | None) -> str:
        """The name of a preset, or of a voice in the store."""
        asked = canonical(voice) if voice else self.presets[0]
        name = self._aliases.get(asked, asked)
        if name in self.presets or (self._clones and name in self.store):
            return name
        if name in OPENAI_VOICES:  # dealt out over the presets, so that two names differ where they can
            return self.presets[OPENAI_VOICES.index(name) % len(self.presets)]
        if name in self.store:
            raise RequestError("voice", f"{name!r} is a cloned voice, and this model cannot clone")
        known = [*self.presets, *(self.store.names() if self._clones else ())]
        whence = "" if name == asked else f", which the alias {asked!r} names"
        raise RequestError("voice", f"there is no voice {name[:80]!r}{whence}; choose from {', '.join(known[:50])}")
