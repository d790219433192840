"""OmniVoice: a Qwen3 with full attention unmasks a whole passage's codes in a few steps, and a DAC speaks them."""

from omnitriton.families.base import Family, stages_in
from omnitriton.families.omnivoice.config import CODEC_FOLDER, CodecConfig, Config
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.messages import Capabilities
from omnitriton.protocol.settings import Settings


class OmniVoice(Family):
    model_types = ("omnivoice",)
    stages = stages_in("omnitriton.families.omnivoice.stages", "talker", "code2wav")

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        self.config = checkpoint.config(Config)
        self.codec_config = checkpoint.config(CodecConfig, f"{CODEC_FOLDER}/config.json")
        self.capabilities = Capabilities(
            family="omnivoice",
            model=settings.model,
            fronts=["speech", "speech_live"],
            inputs=["text"],
            outputs=["audio"],
            voices=["default"],
            speech_inputs=["instructions", "language", "ref_audio", "ref_text"],
            sample_rate=self.codec_config.sample_rate,
            frame_seconds=self.codec_config.hop / self.codec_config.sample_rate,
        )

    def download(self) -> None:
        super().download()
        self.checkpoint.weight_files(CODEC_FOLDER)
