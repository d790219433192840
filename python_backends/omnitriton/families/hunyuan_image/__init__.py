"""HunyuanImage-3.0: one expert model thinks and rewrites the prompt in the ar stage, and denoises in the dit stage."""

from omnitriton.families.base import Family, stages_in
from omnitriton.families.hunyuan_image.config import SYSTEM_PROMPTS, read_config, read_defaults
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.settings import Settings
from omnitriton.stages.diffusion.checkpoint import diffusion_capabilities

ARCHITECTURE = "HunyuanImage3ForCausalMM"
UNSUPPORTED = (
    *("loras", "vae_use_tiling", "enable_cpu_offload", "dit_quantization", "cache_backend"),
    *("cfg_parallel_size", "ulysses_degree"),
)


class HunyuanImage(Family):
    stages = stages_in("omnitriton.families.hunyuan_image.stages", "ar", "dit", "vae")
    split_stages = ("ar", "dit")

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return ARCHITECTURE in checkpoint.json("config.json", required=False).get("architectures", ())

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        self.config = read_config(checkpoint)
        self.defaults = read_defaults(checkpoint)
        for key in UNSUPPORTED:
            if getattr(settings, key) != getattr(Settings(), key):
                raise SetupError(f"{key}: HunyuanImage does not have that; tensor_parallel_size splits it")
        self.capabilities = diffusion_capabilities("hunyuan_image", settings, ["image"] * self.defaults.instruct)

    def download(self) -> None:
        self.checkpoint.fetch([SYSTEM_PROMPTS])
        super().download()
