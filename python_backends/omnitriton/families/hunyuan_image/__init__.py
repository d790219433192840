"""HunyuanImage-3.0: one expert model thinks and rewrites the prompt in the ar stage, and denoises in the dit stage."""

from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import snapshot_download

from omnitriton.engine.memory import GIB, Need
from omnitriton.errors import SetupError
from omnitriton.families.checkpoint import Checkpoint, fetching
from omnitriton.families.drawing.family import DrawFamily
from omnitriton.families.hunyuan_image.config import SYSTEM_PROMPTS, read_config, read_defaults
from omnitriton.settings import Settings
from omnitriton.worker import Worker

if TYPE_CHECKING:
    from omnitriton.layers.device import Device
    from omnitriton.layers.weights import Weights

ARCHITECTURE = "HunyuanImage3ForCausalMM"
WORKING_ROOM = 8 * GIB  # on a card, for each stage: the VAE's four frames, or the experts' rows and the prompts' caches
UNSUPPORTED = (
    *("loras", "vae_use_tiling", "enable_cpu_offload", "dit_quantization", "cache_backend"),
    *("cfg_parallel_size", "ulysses_degree"),
)


class HunyuanImage(DrawFamily):
    name, split_stages = "hunyuan_image", ("ar", "dit")

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        self.settings, self.checkpoint = settings, checkpoint  # it is no diffusers checkpoint, and has no parts
        self.config, self.defaults = read_config(checkpoint), read_defaults(checkpoint)
        for key in UNSUPPORTED:
            if getattr(settings, key) != getattr(Settings(), key):
                raise SetupError(f"{key}: HunyuanImage does not have that; tensor_parallel_size splits it")

    @staticmethod
    def serves(checkpoint: Checkpoint) -> bool:
        return ARCHITECTURE in checkpoint.json("config.json", required=False).get("architectures", ())

    @property
    def inputs(self) -> list[str]:
        return ["image"] if self.defaults.instruct else []

    def download(self) -> None:
        if not Path(self.checkpoint.name).is_dir():
            with fetching(self.checkpoint.name):
                snapshot_download(self.checkpoint.name, allow_patterns=[SYSTEM_PROMPTS])
        self.checkpoint.weight_files()

    def needs(self, device: "Device") -> dict[str, Need]:
        from omnitriton.families.hunyuan_image.sizing import weight_needs

        needs = weight_needs(self.config, device, self.defaults.instruct)
        return {stage: need._replace(fixed=need.fixed + WORKING_ROOM * device.is_cuda) for stage, need in needs.items()}

    def ar(self) -> Worker:
        from omnitriton.families.hunyuan_image.writing import Writer

        return Writer(self)

    def dit(self) -> Worker:
        from omnitriton.families.hunyuan_image.painting import Painter

        return Painter(self)

    def vae(self) -> Worker:
        from omnitriton.families.hunyuan_image.vae import Renderer

        return Renderer(self)

    def open_weights(self) -> "Weights":
        from omnitriton.families.loading import open_weights

        return open_weights(self.checkpoint, self.settings)
