"""Qwen3-Omni: a thinker of experts that hears and sees, a talker with a code predictor, and a streaming codec."""

from typing import TYPE_CHECKING

from omnitriton.engine.memory import Need
from omnitriton.families.checkpoint import Checkpoint
from omnitriton.families.family import Family
from omnitriton.messages import Capabilities
from omnitriton.settings import Settings
from omnitriton.worker import Worker

if TYPE_CHECKING:
    from omnitriton.layers.device import Device


class Qwen3Omni(Family):
    model_types = ("qwen3_omni_moe",)

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        config = checkpoint.json("config.json")
        self.speaks = config.get("enable_audio_output", True)  # the Thinking and Captioner checkpoints do not
        speakers = ((config.get("talker_config") or {}).get("speaker_id") or {}) if self.speaks else {}
        self.capabilities = Capabilities(
            family="qwen3_omni",
            model=settings.model,
            fronts=["chat", "transcribe", *(["speech", "speech_live"] if self.speaks else [])],
            inputs=["text", "audio", "image", "video"],
            outputs=["text", "audio"] if self.speaks else ["text"],
            voices=sorted(speakers, key=lambda name: (name != "ethan", name)),  # the makers' default first
        )

    def needs(self, device: "Device") -> dict[str, Need]:
        from omnitriton.families.loading import read_config
        from omnitriton.families.qwen3_omni.stages import needs

        return needs(read_config(self.checkpoint), self.settings, device)

    def encoder(self) -> Worker:
        from omnitriton.families.qwen3_omni.encoder import encoder

        return encoder(self)

    def thinker(self) -> Worker:
        from omnitriton.families.qwen3_omni.stages import thinker

        return thinker(self)

    def talker(self) -> Worker:
        if not self.speaks:
            return super().talker()
        from omnitriton.families.qwen3_omni.stages import talker

        return talker(self)

    def code2wav(self) -> Worker:
        if not self.speaks:
            return super().code2wav()
        from omnitriton.families.qwen3_omni.stages import code2wav

        return code2wav(self)
