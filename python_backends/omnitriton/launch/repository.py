"""Writes a model repository: the committed one, with settings in its stages and a prefix on its names."""

import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from omnitriton import settings
from omnitriton.errors import SetupError
from omnitriton.launch import deploy
from omnitriton.topology import LINE_OF

PACKAGE = Path(__file__).parents[1]


def template() -> Path:
    """Inside the package when it is installed from a wheel, and at the top of a checkout."""
    packaged = PACKAGE / "model_repository"
    return packaged if packaged.is_dir() else PACKAGE.parents[1] / "model_repository"


def resolve(models: Sequence[str] = (), deploy_file: Path | None = None, **flags: str | None) -> settings.Settings:
    """The command line beats the deploy file, which beats the environment.

    Paths become absolute, since Triton may run elsewhere.
    """
    files = [Path(name) for name in models if name.endswith((".yaml", ".yml"))] + ([deploy_file] if deploy_file else [])
    checkpoints = [name for name in models if not name.endswith((".yaml", ".yml"))]
    if len(files) > 1:
        raise SetupError("expected one deploy file at most")
    values = settings.from_environment() | (deploy.read(files[0]) if files else {})
    if "model" in values and _draws(values["model"]):
        values["image_model"] = values.pop("model")
    values |= _sort(checkpoints) | {key: value for key, value in flags.items() if value}
    if values.get("image_model") and "speech_model" not in values:
        values.setdefault("model", "")  # an image model alone does not bring the cascade with it
    chosen = settings.parse(values)
    return msgspec.structs.replace(
        chosen,
        model=_absolute(chosen.model),
        speech_model=chosen.speech_model and _absolute(chosen.speech_model),
        image_model=chosen.image_model and _absolute(chosen.image_model),
        loras=",".join(f"{name}={_absolute(file)}" for name, file in chosen.lora_files.items()),
        transcriber=_absolute(chosen.transcriber),
        piper_voices=",".join(_absolute(name.strip()) for name in chosen.piper_voices.split(",")),
        data_dir=chosen.data_dir and str(Path(chosen.data_dir).expanduser().absolute()),
    )


def build(target: Path, chosen: settings.Settings, prefix: str = "") -> None:
    """Models of the same names that an earlier build left in `target` are replaced. Others are left alone."""
    if not re.fullmatch(r"([A-Za-z0-9][\w.-]*)?", prefix, re.ASCII):
        raise SetupError(f"--prefix takes letters, digits, '_', '.' and '-', not {prefix!r}")
    models = {source: target / f"{prefix}{source.name}" for source in sorted(template().iterdir())}
    for source, folder in models.items():
        if folder.exists() and (folder.samefile(source) or not _is_ours(source, folder)):
            raise SetupError(f"{folder} is in the way: choose another folder, or rename our models with --prefix")
    for source, folder in models.items():
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
        (folder / "config.pbtxt").write_text(_configure(source, chosen, prefix))


def _sort(checkpoints: list[str]) -> dict[str, str]:
    """Each checkpoint under its setting."""
    drawing = [name for name in checkpoints if _draws(name)]
    others = [name for name in checkpoints if name not in drawing]
    if len(others) > 2 or len(drawing) > 1:
        raise SetupError("expected one model, or a chat model and a speech model, and one image or video model at most")
    return dict([*zip(("model", "speech_model"), others, strict=False), *(("image_model", name) for name in drawing)])


def _draws(name: str) -> bool:
    """Whether it is a diffusers checkpoint. One that the hub does not give is left for the stages to report."""
    if Path(name).exists():
        return Path(name, "model_index.json").is_file()
    with suppress(Exception):  # the hub's errors have no common base, and `build` runs without its package too
        from huggingface_hub import hf_hub_download

        return bool(hf_hub_download(name, "model_index.json"))
    return False


def _absolute(name: str) -> str:
    return str(Path(name).absolute()) if name and Path(name).exists() else name


def _is_ours(source: Path, folder: Path) -> bool:
    own = next(file.name for file in (source / "1").iterdir() if file.is_file())
    return (folder / "1" / own).is_file() and b"omnitriton" in (folder / "1" / own).read_bytes()


def _configure(source: Path, chosen: settings.Settings, prefix: str) -> str:
    text = (source / "config.pbtxt").read_text()
    config = text_format.Parse(text, model_config_pb2.ModelConfig())
    for step in config.ensemble_scheduling.step:
        step.model_name = prefix + step.model_name
    if source.name in LINE_OF:
        for key, value in ({"model": chosen.model} | msgspec.to_builtins(chosen)).items():
            config.parameters[key].string_value = str(value).lower() if isinstance(value, bool) else str(value)
    return f"{text.splitlines()[0]}\n{text_format.MessageToString(config, as_utf8=False)}"
