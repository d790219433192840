"""CosyVoice3: a Qwen2 writes codes at 25 Hz, and a flow-matching decoder speaks them in a clip's voice."""

from typing import TYPE_CHECKING

from omnitriton.engine.memory import Need
from omnitriton.families.checkpoint import Checkpoint
from omnitriton.families.cosyvoice3.config import CLIP_ENCODERS, CONFIG_FILE, WEIGHT_FILES, read_config
from omnitriton.families.family import Family
from omnitriton.messages import Capabilities
from omnitriton.settings import Settings
from omnitriton.worker import Worker

if TYPE_CHECKING:
    from omnitriton.layers.device import Device


class CosyVoice3(Family):
    model_types = ("cosyvoice3",)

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
        )

    def download(self) -> None:
        self.checkpoint.files(*WEIGHT_FILES, *CLIP_ENCODERS)

    def needs(self, device: "Device") -> dict[str, Need]:
        from omnitriton.families.cosyvoice3.stages import needs

        return needs(self, device)

    def talker(self) -> Worker:
        from omnitriton.families.cosyvoice3.stages import talker

        return talker(self)

    def code2wav(self) -> Worker:
        from omnitriton.families.cosyvoice3.stages import code2wav

        return code2wav(self)
