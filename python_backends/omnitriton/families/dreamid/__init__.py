"""DreamID-Omni: twin DiTs, for video and for sound, that attend to each other and to people's faces and voices."""

from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from omnitriton.families.base import UNSHARED_SETTINGS, Family, refuse_settings, stages_in
from omnitriton.families.dreamid import config
from omnitriton.loading.checkpoint import Checkpoint, split_revision
from omnitriton.protocol.settings import Settings
from omnitriton.protocol.topology import IMAGE_CHAIN
from omnitriton.stages.diffusion.checkpoint import diffusion_capabilities

ON_THE_HUB = "XuGuo699/DreamID-Omni"
WAN = "Wan-AI/Wan2.2-TI2V-5B"
MMAUDIO = "hkchengrex/MMAudio"


class DreamID(Family):
    """The checkpoint is the makers' folder of three, or the one of those with the DiTs."""

    stages = stages_in("omnitriton.families.dreamid.stages", *IMAGE_CHAIN.stages)

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        """It is published with no config."""
        return checkpoint.has(*config.DIT_FILES, config.SIZES_FILE) or split_revision(checkpoint.name)[0] == ON_THE_HUB

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        lacked = [key for key in UNSHARED_SETTINGS["image_model"] if key != "vae_use_tiling"]
        for stage in self.stages:
            refuse_settings(settings.of(stage), lacked, "DreamID-Omni")
        resized = checkpoint.has(config.SIZES_FILE)
        self.config = checkpoint.config(config.Config, config.SIZES_FILE) if resized else config.Config()
        media = ["image", "audio"]
        self.capabilities = replace(diffusion_capabilities("dreamid", settings, media, "video"), required_inputs=media)

    @cached_property
    def wan(self) -> Checkpoint:
        return _companion(self.checkpoint, WAN)

    @cached_property
    def mmaudio(self) -> Checkpoint:
        return _companion(self.checkpoint, MMAUDIO)

    def download(self) -> None:
        self.checkpoint.first_of(*config.DIT_FILES)
        self.wan.files(config.TEXT_ENCODER_FILE, config.VIDEO_VAE_FILE)
        self.mmaudio.files(config.AUDIO_VAE_FILE, config.VOCODER_FILE)


def _companion(checkpoint: Checkpoint, name: str) -> Checkpoint:
    """Within the folder, beside it, or else on the hub."""
    folder = checkpoint.folder.absolute()
    near = [place for parent in (folder, folder.parent) if (place := parent / Path(name).name).is_dir()]
    if checkpoint.dummy and not near:
        return checkpoint
    return Checkpoint(str(near[0]) if near else name, checkpoint.dummy)
