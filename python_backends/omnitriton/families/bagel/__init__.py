"""BAGEL: one transformer with two sets of weights. One set reads text and pictures, and the other denoises latents."""

from omnitriton.families.bagel.config import CONFIG_FILES, VAE_FILE, WEIGHT_FILE, read_config
from omnitriton.families.base import Family, stages_in
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.messages import Capabilities
from omnitriton.protocol.settings import Settings
from omnitriton.protocol.topology import SETTING_OF

STAGES = ("encoder", "thinker", "ar", "dit", "vae")
UNSUPPORTED = {
    "model": ("quantization", "tensor_parallel_size", "enable_expert_parallel"),
    "image_model": (
        *("loras", "vae_use_tiling", "enable_cpu_offload", "dit_quantization", "cache_backend", "enable_kv_hand_over"),
        *("tensor_parallel_size", "enable_expert_parallel", "cfg_parallel_size", "ulysses_degree"),
    ),
}


class Bagel(Family):
    model_types = ("bagel",)
    stages = stages_in("omnitriton.families.bagel.stages", *STAGES)

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        """Its first release's config.json has no `model_type`."""
        return super().recognises(checkpoint) or all(map(checkpoint.has, CONFIG_FILES))

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        self.config = read_config(checkpoint)
        for stage in STAGES:
            _refuse_unsupported(settings.of(stage), SETTING_OF[stage], checkpoint)
        media = ["text", "image"]
        self.capabilities = Capabilities("bagel", checkpoint.name, ["chat", "image"], media, media, [])

    def download(self) -> None:
        self.checkpoint.files(WEIGHT_FILE, VAE_FILE)


def _refuse_unsupported(settings: Settings, setting: str, checkpoint: Checkpoint) -> None:
    """Unless that setting names another checkpoint, which is served beside this one."""
    for key in UNSUPPORTED[setting] if getattr(settings, setting) == checkpoint.name else ():
        if getattr(settings, key) != getattr(Settings(), key):
            raise SetupError(f"{key}: BAGEL does not have that; devices can put its stages on several cards")
