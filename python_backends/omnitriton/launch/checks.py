"""What `serve`, `build` and `download` refuse before any weights are read."""

from pathlib import Path

from omnitriton.families import registry
from omnitriton.loading.checkpoint import weights_left_on_the_hub
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.settings import QUANTISED_STAGES, Settings
from omnitriton.protocol.topology import SETTING_OF
from omnitriton.text.pronunciations import read_dictionary


def check(chosen: Settings) -> None:
    """The machine is not asked about its devices or its memory, since a repository may be built for another."""
    read_dictionary(chosen.pronunciations)
    for name, source in chosen.lora_files.items():
        if source.endswith(".safetensors") and Path(source).is_absolute() and not Path(source).is_file():
            raise SetupError(f"loras: {name} cannot be loaded from {source}: there is no such file")
    for stage in chosen.by_stage:
        family = registry.family_of(stage, chosen)
        if stage in QUANTISED_STAGES and chosen.of(stage).quantization != "none" and not family.need(stage):
            raise SetupError(f"quantization: this server's {stage} has no decoder of ours to quantise")
    for stage, setting in SETTING_OF.items():
        own = chosen.of(stage)
        if getattr(chosen, setting) and own.device != "cpu" and own.devices and own.devices.count(",") + 1 < own.ranks:
            raise SetupError(f"devices: the {stage} has {own.ranks} ranks, and only the devices {own.devices}")
    with weights_left_on_the_hub():
        registry.download(chosen)
