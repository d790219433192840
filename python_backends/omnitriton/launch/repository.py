"""Writes a model repository: what the checkpoints use of the committed one, with settings, replicas and a prefix."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from omnitriton.families import registry
from omnitriton.launch.configuration import resolve
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.settings import Settings
from omnitriton.protocol.topology import CHAIN_OF, SETTING_OF, chains_for, replica_name, services_for

__all__ = ["build", "resolve", "template"]

PACKAGE = Path(__file__).parents[1]
IDLE_MARGIN = 30  # seconds by which Triton's idle timeout for a live session exceeds the front's
OURS = re.compile(
    rb"from omnitriton\.backends[\w.]* import \w+ as TritonPythonModel\s*|.* this omnitriton ensemble .*\s*"
)


def template() -> Path:
    """Inside the package when it is installed from a wheel, and at the top of a checkout."""
    packaged = PACKAGE / "model_repository"
    return packaged if packaged.is_dir() else PACKAGE.parents[1] / "model_repository"


def build(target: Path, chosen: Settings, prefix: str = "", whole: bool = False) -> None:
    """Models that an earlier build left in `target` under this prefix are replaced or removed. Others are left alone.

    With `whole`, no checkpoint is read, and every model is written.
    """
    if not re.fullmatch(r"([A-Za-z0-9][\w.-]*)?", prefix, re.ASCII):
        raise SetupError(f"--prefix takes letters, digits, '_', '.' and '-', not {prefix!r}")
    sources = sorted(template().iterdir())
    used = {source.name for source in sources} if whole else _used(chosen)
    chains = "" if whole else ",".join(sorted(name for name in used if name.endswith("_chain")))
    chosen = msgspec.structs.replace(chosen, chains=chains)
    models = {
        target / (prefix + replica_name(source.name, index)): (source, config)
        for source in sources
        if source.name in used
        for index, config in enumerate(_configurations(source, chosen, prefix))
    }
    for folder, (source, _) in models.items():
        if folder.exists() and (folder.samefile(source) or not _is_ours(source, folder)):
            raise SetupError(f"{folder} is in the way: choose another folder, or rename our models with --prefix")
    for folder, (source, config) in models.items():
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
        (folder / "config.pbtxt").write_text(config)
    for source in sources:
        for folder in _copies(source, target, prefix):
            if folder not in models and not folder.is_symlink() and _is_ours(source, folder):
                shutil.rmtree(folder)


def _used(chosen: Settings) -> set[str]:
    """The names of the models that the checkpoints use."""
    names = {"status", "metrics"}
    for longest in CHAIN_OF.values():
        capabilities = registry.family_of(longest.stages[0], chosen).capabilities
        names.update(name for service in services_for(capabilities.fronts) for name in service.models)
        for chain in chains_for(capabilities.fronts, capabilities.thinker_reads):
            names.update(chain.stages, [chain.name])
    return names


def _copies(source: Path, target: Path, prefix: str) -> list[Path]:
    """The folders that have the name of this model, or of a replica of it."""
    replicas = r"(_\d+)?" if source.name in SETTING_OF or source.name.endswith("_chain") else ""
    return [
        folder for folder in target.iterdir() if re.fullmatch(re.escape(prefix + source.name) + replicas, folder.name)
    ]


def _is_ours(source: Path, folder: Path) -> bool:
    """A model of the user's may use omnitriton too, but has more than our one line."""
    own = next(file.name for file in (source / "1").iterdir() if file.is_file())
    return (folder / "1" / own).is_file() and bool(OURS.fullmatch((folder / "1" / own).read_bytes()))


def _configurations(source: Path, chosen: Settings, prefix: str) -> Iterator[str]:
    """One for each copy of the model."""
    text = (source / "config.pbtxt").read_text()
    config = text_format.Parse(text, model_config_pb2.ModelConfig())
    stages = [step.model_name for step in config.ensemble_scheduling.step]
    copies = chosen.replicas(stages[0]) if stages else chosen.copies(source.name) if source.name in SETTING_OF else 1
    if config.HasField("sequence_batching"):
        config.sequence_batching.max_sequence_idle_microseconds = int((chosen.max_idle_seconds + IDLE_MARGIN) * 1e6)
    for index in range(copies):
        for step, stage in zip(config.ensemble_scheduling.step, stages, strict=True):
            step.model_name = prefix + replica_name(stage, index % chosen.copies(stage))
        own = {"model": chosen.model} | msgspec.to_builtins(msgspec.structs.replace(chosen, replica=index))
        for key, value in {} if stages else own.items():
            config.parameters[key].string_value = str(value).lower() if isinstance(value, bool) else str(value)
        yield f"{text.splitlines()[0]}\n{text_format.MessageToString(config, as_utf8=False)}"
