"""MiMo-Audio: one language model reads and writes both text and patches of an audio tokenizer's codes."""

from pathlib import Path

from omnitriton.families.base import Family, refuse_settings, stages_in
from omnitriton.families.mimo_audio.config import Config, TokenizerConfig
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.memory_plan import NeedOn
from omnitriton.protocol.messages import Capabilities
from omnitriton.protocol.settings import Settings
from omnitriton.protocol.topology import STAGES

ARCHITECTURES = (["MiMoAudioModel"], ["MiMoAudioForCausalLM"])  # as it is published, and as the makers' class saves it
AUDIO_TOKENIZER = "XiaomiMiMo/MiMo-Audio-Tokenizer"


class MimoAudio(Family):
    stages = stages_in("omnitriton.families.mimo_audio.stages", *STAGES)

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        """Its `model_type` is Qwen2's."""
        return checkpoint.description().get("architectures") in ARCHITECTURES

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        self.config = checkpoint.config(Config)
        self.audio_tokenizer = Checkpoint(settings.audio_tokenizer or _usual_tokenizer(checkpoint), checkpoint.dummy)
        self.tokenizer_config = self.audio_tokenizer.config(TokenizerConfig).cut_to(self.config)
        self.capabilities = Capabilities(
            family="mimo_audio",
            model=settings.model,
            fronts=["chat", "transcribe", "speech", "speech_live"],
            inputs=["text", "audio"],
            outputs=["text", "audio"],
            voices=["default"],
            speech_inputs=["instructions", "ref_audio", "ref_text"],
            sample_rate=self.tokenizer_config.sampling_rate,
            frame_seconds=self.config.group_size * self.tokenizer_config.frame_seconds,
        )

    def download(self) -> None:
        super().download()
        self.audio_tokenizer.weight_files()

    def need(self, stage: str) -> NeedOn | None:
        """Only the stages that it fills are checked, since it may speak for a chat model that is quantised."""
        if stage in self.stages:
            refuse_settings(self.settings.of(stage), ("quantization", "tensor_parallel_size"), "MiMo-Audio")
        return super().need(stage)


def _usual_tokenizer(checkpoint: Checkpoint) -> str:
    """The makers' instructions put its folder beside the model's."""
    beside = checkpoint.folder.absolute().parent / Path(AUDIO_TOKENIZER).name
    return str(beside) if beside.is_dir() else AUDIO_TOKENIZER
