"""Fish Speech S2: a slow decoder samples a frame's first code, a fast one the rest, and a causal DAC speaks them."""

from omnitriton.families.base import Family, stages_in
from omnitriton.families.fish_speech.config import CODEC_FILE, Config
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.messages import Capabilities
from omnitriton.protocol.settings import Settings


class FishSpeech(Family):
    model_types = ("fish_qwen3_omni",)
    stages = stages_in("omnitriton.families.fish_speech.stages", "talker", "code2wav")

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        self.config = checkpoint.config(Config)
        codec = self.config.codec_config
        self.capabilities = Capabilities(
            family="fish_speech",
            model=settings.model,
            fronts=["speech", "speech_live"],
            inputs=["text"],
            outputs=["audio"],
            voices=["default"],
            speech_inputs=["ref_audio", "ref_text"],
            sample_rate=codec.sample_rate,
            frame_seconds=codec.hop / codec.sample_rate,
        )

    def download(self) -> None:
        super().download()
        self.checkpoint.files(CODEC_FILE)
