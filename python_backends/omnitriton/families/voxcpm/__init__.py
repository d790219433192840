"""VoxCPM and VoxCPM2: two language models steer a flow that makes patches of a VAE's latents."""

from omnitriton.families.base import Family, stages_in
from omnitriton.families.voxcpm.config import MODEL_FILES, VAE_FILES, read_config
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.messages import Capabilities
from omnitriton.protocol.settings import Settings


class VoxCPM(Family):
    model_types = ("voxcpm", "voxcpm2")
    stages = stages_in("omnitriton.families.voxcpm.stages", "talker", "code2wav")

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.describes("lm_config", "dit_config")  # its config names no model_type

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        self.config = read_config(checkpoint)
        vae = self.config.audio_vae_config
        self.capabilities = Capabilities(
            family="voxcpm2" if self.config.is_second else "voxcpm",
            model=settings.model,
            fronts=["speech", "speech_live"],
            inputs=["text"],
            outputs=["audio"],
            voices=["default"],
            speech_inputs=["instructions"] * self.config.is_second + ["ref_audio", "ref_text"],
            sample_rate=vae.output_rate,
            frame_seconds=self.config.patch_size * vae.hop / vae.sample_rate,
        )

    def download(self) -> None:
        self.checkpoint.first_of(*MODEL_FILES)
        self.checkpoint.first_of(*VAE_FILES)
