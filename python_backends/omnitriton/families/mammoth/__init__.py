"""MammothModa2: a vision-language model, with more MLPs for picture tokens, whose hidden states condition a DiT."""

from omnitriton.families.base import CHAT_AND_IMAGE_STAGES, ChatAndImageFamily, stages_in
from omnitriton.families.mammoth.config import VOCABULARY_FILES, Config
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.settings import Settings


class Mammoth(ChatAndImageFamily):
    title = "MammothModa2"
    model_types = ("mammothmoda2",)
    stages = stages_in("omnitriton.families.mammoth.stages", *CHAT_AND_IMAGE_STAGES)

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        self.config = checkpoint.config(Config)

    def download(self) -> None:
        super().download()
        self.checkpoint.files(*VOCABULARY_FILES)
