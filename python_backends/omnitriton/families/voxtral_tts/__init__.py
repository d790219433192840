"""Voxtral TTS: a Mistral picks a frame's semantic code, and a small flow makes its acoustic ones."""

from omnitriton.families.base import Family, stages_in
from omnitriton.families.voxtral_tts.config import CONFIG_FILE, WEIGHT_FILE, Config, voice_file
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.messages import Capabilities
from omnitriton.protocol.settings import Settings
from omnitriton.stages.talker.voices import Preset

DEFAULT_VOICE = "neutral_female"


class VoxtralTTS(Family):
    """The published checkpoint lacks the codec's encoder, so it has only its preset voices."""

    model_types = ("voxtral_tts",)
    stages = stages_in("omnitriton.families.voxtral_tts.stages", "talker", "code2wav")

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return "audio_tokenizer_args" in (checkpoint.description(CONFIG_FILE).get("multimodal") or ())

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        self.config = checkpoint.config(Config, CONFIG_FILE)
        codec = self.config.multimodal.audio_tokenizer_args
        self.presets = {name: _described(name) for name in codec.voice}
        self.capabilities = Capabilities(
            family="voxtral_tts",
            model=settings.model,
            fronts=["speech", "speech_live"],
            inputs=["text"],
            outputs=["audio"],
            voices=sorted(codec.voice, key=lambda name: name != DEFAULT_VOICE),
            sample_rate=codec.sampling_rate,
            frame_seconds=codec.hop / codec.sampling_rate,
        )

    def download(self) -> None:
        self.checkpoint.files(WEIGHT_FILE, *map(voice_file, self.capabilities.voices))


def _described(name: str) -> Preset:
    """By a name such as fr_female, or casual_male, which is English."""
    manner, _, sex = name.rpartition("_")
    language = manner if len(manner) == 2 else "en"
    return Preset(language, "female" if sex == "female" else "male" if sex == "male" else None)
