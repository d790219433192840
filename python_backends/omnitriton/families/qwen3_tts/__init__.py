"""Qwen3-TTS at 12 Hz. The checkpoint decides the task: preset speakers, a described voice, or a cloned one."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from omnitriton.engine.memory import Need
from omnitriton.families.checkpoint import Checkpoint
from omnitriton.families.family import Family
from omnitriton.families.qwen3_tts.config import CODEC_FOLDER, read_configs
from omnitriton.messages import Capabilities
from omnitriton.settings import Settings
from omnitriton.worker import Worker

if TYPE_CHECKING:
    from omnitriton.layers.device import Device


class Qwen3TTS(Family):
    model_types = ("qwen3_tts",)

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(replace(settings, max_num_seqs=settings.max_num_seqs or 256), checkpoint)
        self.config, self.codec_config = read_configs(checkpoint)
        task, talker = self.config.tts_model_type, self.config.talker_config
        inputs = {
            "custom_voice": [] if self.config.tts_model_size == "0b6" else ["instructions"],
            "voice_design": ["instructions"],
            "base": ["ref_audio", "ref_text", "speaker_embedding"],
        }
        self.capabilities = Capabilities(
            family="qwen3_tts",
            model=settings.model,
            fronts=["speech", "speech_live"],
            inputs=["text"],
            outputs=["audio"],
            voices=[*talker.speakers] or ["default"],
            speech_inputs=["language", *inputs[task]],
            languages=["auto", *(name for name in talker.codec_language_id or () if "dialect" not in name)],
        )

    def download(self) -> None:
        super().download()
        self.checkpoint.weight_files(CODEC_FOLDER)

    def needs(self, device: "Device") -> dict[str, Need]:
        from omnitriton.families.qwen3_tts.stages import needs

        return needs(self, device)

    def talker(self) -> Worker:
        from omnitriton.families.qwen3_tts.stages import talker

        return talker(self)

    def code2wav(self) -> Worker:
        from omnitriton.families.qwen3_tts.stages import code2wav

        return code2wav(self)
