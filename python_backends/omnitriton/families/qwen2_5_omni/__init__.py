"""Qwen2.5-Omni: a thinker that hears and sees, a talker that reads its hidden states, and a flow-matching decoder."""

from typing import TYPE_CHECKING

from omnitriton.engine.memory import Need
from omnitriton.families.checkpoint import Checkpoint
from omnitriton.families.family import Family
from omnitriton.messages import Capabilities
from omnitriton.settings import Settings
from omnitriton.worker import Worker

if TYPE_CHECKING:
    from omnitriton.layers.device import Device

SPEAKERS_FILE = "spk_dict.pt"
VOICES = ("chelsie", "ethan")


class Qwen25Omni(Family):
    model_types = ("qwen2_5_omni",)

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        self.speaks = checkpoint.json("config.json").get("enable_audio_output", True)
        self.capabilities = Capabilities(
            family="qwen2_5_omni",
            model=settings.model,
            fronts=["chat", "transcribe", *(["speech", "speech_live"] if self.speaks else [])],
            inputs=["text", "audio", "image", "video"],
            outputs=["text", "audio"] if self.speaks else ["text"],
            voices=list(VOICES) if self.speaks else [],
            thinker_reads=self.speaks,
        )

    def download(self) -> None:
        super().download()
        if self.speaks:
            self.checkpoint.files(SPEAKERS_FILE)

    def needs(self, device: "Device") -> dict[str, Need]:
        from omnitriton.families.loading import read_config
        from omnitriton.families.qwen2_5_omni.stages import needs

        return needs(read_config(self.checkpoint), device)

    def encoder(self) -> Worker:
        from omnitriton.families.qwen2_5_omni.encoder import encoder

        return encoder(self)

    def thinker(self) -> Worker:
        from omnitriton.families.qwen2_5_omni.stages import thinker

        return thinker(self)

    def talker(self) -> Worker:
        if not self.speaks:
            return super().talker()
        from omnitriton.families.qwen2_5_omni.stages import talker

        return talker(self)

    def code2wav(self) -> Worker:
        if not self.speaks:
            return super().code2wav()
        from omnitriton.families.qwen2_5_omni.token2wav import code2wav

        return code2wav(self)
