"""Ming-omni-tts: a Qwen2 or a mixture of experts steers a flow that makes patches of a VAE's latents."""

from omnitriton.families.base import Family, stages_in
from omnitriton.families.ming_tts.config import SPEAKER_FILE, read_config
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.messages import Capabilities
from omnitriton.protocol.settings import Settings


class MingTTS(Family):
    model_types = ("bailingmm",)
    stages = stages_in("omnitriton.families.ming_tts.stages", "talker", "code2wav")

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.describes("llm_config", "ditar_config", "aggregator_config")  # its model_type may be "dense"

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        self.config = read_config(checkpoint)
        vae = self.config.audio_tokenizer_config
        self.capabilities = Capabilities(
            family="ming_tts",
            model=settings.model,
            fronts=["speech", "speech_live"],
            inputs=["text"],
            outputs=["audio"],
            voices=["default"],
            speech_inputs=["instructions", "ref_audio", "ref_text", "speaker_embedding"],
            sample_rate=vae.sample_rate,
            frame_seconds=self.config.ditar_config.patch_size * vae.hop / vae.sample_rate,
        )

    def download(self) -> None:
        super().download()
        self.checkpoint.files(SPEAKER_FILE)
