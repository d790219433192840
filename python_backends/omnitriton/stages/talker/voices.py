"""What a request's `voice` means: an alias, a preset, a cloned voice, or one of OpenAI's names."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from omnitriton.media.voice_store import VoiceStore, canonical
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Capabilities
from omnitriton.protocol.settings import Settings

OPENAI_VOICES = (
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"),
    *("marin", "nova", "onyx", "sage", "shimmer", "verse"),
)
SEXES = {  # as each sounds. alloy is neither, and is most clients' default, so it is the model's default
    "female": ("nova", "shimmer", "coral", "marin", "sage"),
    "male": ("ash", "onyx", "echo", "fable", "ballad", "cedar", "verse"),
}


class Preset(NamedTuple):
    language: str  # its own, as a code such as "en"
    sex: Literal["female", "male"] | None = None


class VoiceResolver:
    def __init__(self, capabilities: Capabilities, settings: Settings, known: Mapping[str, Preset]) -> None:
        """`known` describes any of the presets."""
        self._known = {name: known[name] for name in capabilities.voices if name in known}
        self.presets = capabilities.voices
        self.store = VoiceStore(settings.voice_folder)
        self._clones = "ref_audio" in capabilities.speech_inputs
        self._aliases = {canonical(alias): canonical(target) for alias, target in settings.aliases.items()}

    def resolve(self, voice: str | None, language: str | None = None) -> str:
        """The name of a preset, or of a voice in the store. `language` is a code, and steers only the stand-ins."""
        if not (voice or self.presets):
            raise self._none_preset()
        asked = canonical(voice) if voice else self._native(self.presets, language)[0]
        name = self._aliases.get(asked, asked)
        if name in self.presets or (self._clones and name in self.store):
            return name
        if name in OPENAI_VOICES and self.presets:
            return self._stand_in(name, language)
        if name in self.store:
            raise RequestError("voice", f"{name!r} is a cloned voice, and this model cannot clone")
        if not self.presets:
            raise self._none_preset(f"there is no voice {name[:80]!r}, and ")
        known = [*self.presets, *(self.store.names() if self._clones else ())]
        whence = "" if name == asked else f", which the alias {asked!r} names"
        raise RequestError("voice", f"there is no voice {name[:80]!r}{whence}; choose from {', '.join(known[:50])}")

    def _none_preset(self, opening: str = "") -> RequestError:
        cloned = ", ".join(self.store.names()[:50]) or "none yet"
        advice = f": send ref_audio, or name a cloned voice ({cloned})" if self._clones else ""
        return RequestError("voice", f"{opening}this model has no preset voice{advice}")

    def _stand_in(self, name: str, language: str | None) -> str:
        """Names are dealt out over the presets that fit, so that two differ where they can."""
        for sex, names in SEXES.items():
            fitting = [each for each, preset in self._known.items() if preset.sex == sex]
            if name in names and fitting:
                choice = self._native(fitting, language)
                return choice[names.index(name) % len(choice)]
        choice = self._native(self.presets, language)
        return choice[OPENAI_VOICES.index(name) % len(choice)]

    def _native(self, names: list[str], language: str | None) -> list[str]:
        """Those whose own language it is, or else the default voice's. Failing both, all of them."""
        default = self._known.get(self.presets[0])
        for wanted in (language, default and default.language):
            if native := [name for name in names if name in self._known and self._known[name].language == wanted]:
                return native
        return names
