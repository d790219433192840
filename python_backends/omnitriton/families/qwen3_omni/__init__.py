"""Qwen3-Omni: a multimodal MoE thinker, a talker with a code predictor, and a streaming codec."""

from omnitriton.families.base import Family, stages_in
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.messages import Capabilities
from omnitriton.protocol.settings import Settings
from omnitriton.protocol.topology import STAGES, TEXT_CHAIN
from omnitriton.stages.talker.voices import Preset

# Its makers advise this persona, and asking for plain talk: the talker stumbles on lists and other formatting.
SYSTEM_PROMPT = (
    "You are Qwen-Omni, a smart voice assistant created by Alibaba Qwen. All that you write is spoken aloud, so write "
    "only the words to be heard, with no lists, formatting, symbols or stage directions. Answer briefly and naturally, "
    "in the user's language, and ask if something is unclear."
)


class Qwen3Omni(Family):
    takes_adapter = True
    model_types = ("qwen3_omni_moe",)
    stages = stages_in("omnitriton.families.qwen3_omni.stages", *STAGES)
    presets = {"ethan": Preset("en", "male"), "aiden": Preset("en", "male"), "chelsie": Preset("en", "female")}
    system_prompt = SYSTEM_PROMPT

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        config = checkpoint.json("config.json")
        self.speaks = config.get("enable_audio_output", True)  # the Thinking and Captioner checkpoints do not
        speakers = ((config.get("talker_config") or {}).get("speaker_id") or {}) if self.speaks else {}
        if not self.speaks:
            self.stages = {stage: self.stages[stage] for stage in TEXT_CHAIN.stages}
        self.capabilities = Capabilities(
            family="qwen3_omni",
            model=settings.model,
            fronts=["chat", "transcribe", *(["speech", "speech_live"] if self.speaks else [])],
            inputs=["text", "audio", "image", "video"],
            outputs=["text", "audio"] if self.speaks else ["text"],
            voices=sorted(speakers, key=lambda name: (name != "ethan", name)),  # the makers' default first
        )
