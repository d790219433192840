"""BAGEL: one transformer with two sets of weights. One set reads text and pictures, and the other denoises latents."""

from omnitriton.families.bagel.config import CONFIG_FILES, VAE_FILE, WEIGHT_FILE, read_config
from omnitriton.families.base import CHAT_AND_IMAGE_STAGES, ChatAndImageFamily, stages_in
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.settings import Settings


class Bagel(ChatAndImageFamily):
    title = "BAGEL"
    model_types = ("bagel",)
    stages = stages_in("omnitriton.families.bagel.stages", *CHAT_AND_IMAGE_STAGES)

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        """Its first release's config.json has no `model_type`."""
        return super().recognises(checkpoint) or all(map(checkpoint.has, CONFIG_FILES))

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        self.config = read_config(checkpoint)

    def download(self) -> None:
        self.checkpoint.files(WEIGHT_FILE, VAE_FILE)
