"""Qwen3-TTS at 12 Hz. The checkpoint decides the task: preset speakers, a described voice, or a cloned one."""

from msgspec.structs import replace

from omnitriton.families.base import Family, stages_in
from omnitriton.families.qwen3_tts.config import CODEC_FOLDER, read_configs
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.messages import Capabilities
from omnitriton.protocol.settings import Settings
from omnitriton.stages.talker.voices import Preset

PRESETS = {  # as the model card describes them. Dylan and Eric speak dialects
    **dict.fromkeys(("ryan", "aiden"), Preset("en", "male")),
    **dict.fromkeys(("serena", "vivian"), Preset("zh", "female")),
    "uncle_fu": Preset("zh", "male"),
    "ono_anna": Preset("ja", "female"),
    "sohee": Preset("ko", "female"),
}


class Qwen3TTS(Family):
    takes_adapter = True
    float16_overflows = ("talker",)
    model_types = ("qwen3_tts",)
    stages = stages_in("omnitriton.families.qwen3_tts.stages", "talker", "code2wav")
    presets = PRESETS

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(replace(settings, max_num_seqs=settings.max_num_seqs or 256), checkpoint)
        self.config, self.codec_config = read_configs(checkpoint)
        task = self.config.tts_model_type
        talker = self.config.talker_config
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
            voices=sorted(talker.speakers, key=lambda name: name != "ryan") or ["default"],
            speech_inputs=["language", *inputs[task]],
            languages=["auto", *(name for name in talker.codec_language_id or () if "dialect" not in name)],
        )

    def download(self) -> None:
        super().download()
        self.checkpoint.weight_files(CODEC_FOLDER)
