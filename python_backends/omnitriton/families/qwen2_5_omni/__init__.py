"""Qwen2.5-Omni: a multimodal thinker, a talker that reads its hidden states, and a flow-matching decoder."""

from omnitriton.families.base import Family, stages_in
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.messages import Capabilities
from omnitriton.protocol.settings import Settings
from omnitriton.protocol.topology import STAGES, TEXT_CHAIN
from omnitriton.stages.talker.voices import Preset

SPEAKERS_FILE = "spk_dict.pt"
VOICES = ("chelsie", "ethan")
SYSTEM_PROMPT = (  # the talker was trained under it
    "You are Qwen, a virtual human developed by the Qwen Team, Alibaba Group, capable of perceiving auditory and "
    "visual inputs, as well as generating text and speech."
)


class Qwen25Omni(Family):
    takes_adapter = True
    model_types = ("qwen2_5_omni",)
    stages = stages_in("omnitriton.families.qwen2_5_omni.stages", *STAGES)
    presets = {"chelsie": Preset("en", "female"), "ethan": Preset("en", "male")}
    system_prompt = SYSTEM_PROMPT

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        self.speaks = checkpoint.json("config.json").get("enable_audio_output", True)
        if not self.speaks:
            self.stages = {stage: self.stages[stage] for stage in TEXT_CHAIN.stages}
        self.capabilities = Capabilities(
            family="qwen2_5_omni",
            model=settings.model,
            fronts=["chat", "transcribe", *(["speech", "speech_live"] if self.speaks else [])],
            inputs=["text", "audio", "image", "video"],
            outputs=["text", "audio"] if self.speaks else ["text"],
            voices=list(VOICES) if self.speaks else [],
            thinker_reads=self.speaks,
            frame_seconds=0.02,
        )

    def download(self) -> None:
        super().download()
        if self.speaks:
            self.checkpoint.files(SPEAKERS_FILE)
