"""The deploy file: YAML that names the model and points voice names at voices."""

from pathlib import Path
from typing import Literal

import msgspec
import yaml

from omnitriton.errors import SetupError


class _Deploy(msgspec.Struct, forbid_unknown_fields=True):
    model: str = ""
    voice_aliases: dict[str, str] | Literal[""] = ""  # a key with nothing after it is an empty string


def read(path: Path) -> dict[str, str]:
    """As settings. A model that is a folder is found from the file's own folder."""
    try:  # the base loader keeps every value a string, so a voice may be called `no` or `007`
        deploy = msgspec.convert(yaml.load(path.read_bytes(), yaml.BaseLoader) or {}, _Deploy)
    except (yaml.YAMLError, msgspec.ValidationError) as error:
        raise SetupError(f"{path}: {' '.join(str(error).split())}") from None
    found = {"voice_aliases": ",".join(f"{alias}={target}" for alias, target in (deploy.voice_aliases or {}).items())}
    if deploy.model:
        found["model"] = str(beside) if (beside := path.parent / deploy.model).exists() else deploy.model
    return {key: value for key, value in found.items() if value}
