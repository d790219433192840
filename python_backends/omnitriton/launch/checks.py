"""What `serve`, `build` and `download` refuse before any weights are read."""

from pathlib import Path

from omnitriton.families import registry
from omnitriton.loading.checkpoint import weights_left_on_the_hub
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.settings import Settings
from omnitriton.protocol.topology import SETTING_OF
from omnitriton.text.pronunciations import read_dictionary


def check(chosen: Settings) -> None:
    """The machine is not asked about its devices or its memory, since a repository may be built for another."""
    read_dictionary(chosen.pronunciations)
    for name, source in chosen.lora_files.items():
        if source.endswith(".safetensors") and Path(source).is_absolute() and not Path(source).is_file():
            raise SetupError(f"loras: {name} cannot be loaded from {source}: there is no such file")
    for stage in chosen.by_stage:
        registry.family_of(stage, chosen)
    for stage, setting in SETTING_OF.items():
        own = chosen.of(stage)
        if getattr(chosen, setting) and own.device != "cpu" and own.devices and own.devices.count(",") + 1 < own.ranks:
            raise SetupError(f"devices: the {stage} has {own.ranks} ranks, and only the devices {own.devices}")
    with weights_left_on_the_hub():
        registry.download(chosen)
