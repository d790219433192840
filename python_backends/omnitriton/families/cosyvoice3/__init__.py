"""CosyVoice3: a Qwen2 writes codes at 25 Hz, and a flow-matching decoder speaks them in a clip's voice."""

from omnitriton.families.base import Family, stages_in
from omnitriton.families.cosyvoice3.config import CLIP_ENCODERS, CONFIG_FILE, WEIGHT_FILES, read_config
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.messages import Capabilities
from omnitriton.protocol.settings import Settings


class CosyVoice3(Family):
    model_types = ("cosyvoice3",)
    stages = stages_in("omnitriton.families.cosyvoice3.stages", "talker", "code2wav")

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.has(CONFIG_FILE) or super().recognises(checkpoint)  # the published config.json is empty

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        self.config = read_config(checkpoint)
        self.capabilities = Capabilities(
            family="cosyvoice3",
            model=settings.model,
            fronts=["speech", "speech_live"],
            inputs=["text"],
            outputs=["audio"],
            voices=["default"],
            speech_inputs=["instructions", "ref_audio", "ref_text", "speaker_embedding"],
            frame_seconds=0.04,
        )

    def download(self) -> None:
        self.checkpoint.files(*WEIGHT_FILES, *CLIP_ENCODERS)
