"""Ming-flash-omni 2.0: a large mixture of experts that hears and sees, whose words Ming's talker reads aloud."""

from omnitriton.families.base import Family, stages_in
from omnitriton.families.ming_flash.config import SPEAKER_FILE, TALKER, VAE, Config, read_presets, read_talker
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.messages import Capabilities
from omnitriton.protocol.settings import Settings
from omnitriton.protocol.topology import STAGES


class MingFlash(Family):
    model_types = ("bailingmm_moe_v2_lite",)
    stages = stages_in("omnitriton.families.ming_flash.stages", *STAGES)

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        self.config = checkpoint.config(Config)
        self.talker_config = read_talker(checkpoint)
        self.preset_clips = read_presets(checkpoint)
        vae = self.talker_config.audio_tokenizer_config
        self.capabilities = Capabilities(
            family="ming_flash",
            model=settings.model,
            fronts=["chat", "transcribe", "speech", "speech_live"],
            inputs=["text", "audio", "image", "video"],
            outputs=["text", "audio"],
            voices=[*self.preset_clips] or ["default"],
            speech_inputs=["instructions", "ref_audio", "ref_text", "speaker_embedding"],
            sample_rate=vae.sample_rate,
            frame_seconds=self.talker_config.ditar_config.patch_size * vae.hop / vae.sample_rate,
        )

    def download(self) -> None:
        for subfolder in "", TALKER, VAE:
            self.checkpoint.weight_files(subfolder)
        self.checkpoint.files(SPEAKER_FILE, *(clip.file for clip in self.preset_clips.values()))
