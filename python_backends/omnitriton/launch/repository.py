"""Writes a model repository: the committed one, with settings in its models, replicas, and a prefix on its names."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from omnitriton.errors import SetupError
from omnitriton.launch.choosing import resolve
from omnitriton.settings import Settings
from omnitriton.topology import LINE_OF, replica_name

__all__ = ["build", "resolve", "template"]

PACKAGE = Path(__file__).parents[1]
IDLE_MARGIN = 30  # seconds by which Triton's patience with a live session exceeds the front's


def template() -> Path:
    """Inside the package when it is installed from a wheel, and at the top of a checkout."""
    packaged = PACKAGE / "model_repository"
    return packaged if packaged.is_dir() else PACKAGE.parents[1] / "model_repository"


def build(target: Path, chosen: Settings, prefix: str = "") -> None:
    """Models that an earlier build left in `target` under this prefix are replaced. Others are left alone."""
    if not re.fullmatch(r"([A-Za-z0-9][\w.-]*)?", prefix, re.ASCII):
        raise SetupError(f"--prefix takes letters, digits, '_', '.' and '-', not {prefix!r}")
    models = {
        target / (prefix + replica_name(source.name, index)): (source, config)
        for source in sorted(template().iterdir())
        for index, config in enumerate(_configurations(source, chosen, prefix))
    }
    for folder, (source, _) in models.items():
        if folder.exists() and (folder.samefile(source) or not _is_ours(source, folder)):
            raise SetupError(f"{folder} is in the way: choose another folder, or rename our models with --prefix")
    for folder, (source, config) in models.items():
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
        (folder / "config.pbtxt").write_text(config)
    for source in template().iterdir():
        if source.name in LINE_OF or source.name.endswith("_chain"):
            for folder in target.iterdir():
                copied = re.fullmatch(rf"{re.escape(prefix + source.name)}_\d+", folder.name)
                if copied and folder not in models and _is_ours(source, folder):
                    shutil.rmtree(folder)  # a replica that is no longer wanted


def _is_ours(source: Path, folder: Path) -> bool:
    own = next(file.name for file in (source / "1").iterdir() if file.is_file())
    return (folder / "1" / own).is_file() and b"omnitriton" in (folder / "1" / own).read_bytes()


def _configurations(source: Path, chosen: Settings, prefix: str) -> Iterator[str]:
    """One for each copy of the model."""
    text = (source / "config.pbtxt").read_text()
    config = text_format.Parse(text, model_config_pb2.ModelConfig())
    stages = [step.model_name for step in config.ensemble_scheduling.step]
    copies = chosen.replicas(stages[0]) if stages else chosen.copies(source.name) if source.name in LINE_OF else 1
    if config.HasField("sequence_batching"):
        config.sequence_batching.max_sequence_idle_microseconds = int((chosen.max_idle_seconds + IDLE_MARGIN) * 1e6)
    for index in range(copies):
        for step, stage in zip(config.ensemble_scheduling.step, stages, strict=True):
            step.model_name = prefix + replica_name(stage, index % chosen.copies(stage))
        own = {"model": chosen.model} | msgspec.to_builtins(msgspec.structs.replace(chosen, replica=index))
        for key, value in {} if stages else own.items():
            config.parameters[key].string_value = str(value).lower() if isinstance(value, bool) else str(value)
        yield f"{text.splitlines()[0]}\n{text_format.MessageToString(config, as_utf8=False)}"
