"""The commands of whoever runs a server."""

import importlib
import json
from enum import Enum
from pathlib import Path
from types import ModuleType
from typing import Annotated

import typer
from typer import Argument, Option

from omnitriton.cli.options import ApiKey, Prefix, Url, note
from omnitriton.client import Client
from omnitriton.client.clients import DEFAULT_URL
from omnitriton.errors import SetupError
from omnitriton.launch import repository
from omnitriton.launch.choosing import is_deploy_file


class LoadFormat(str, Enum):
    auto = "auto"
    dummy = "dummy"


MODELS = "A hub id, a folder or a deploy file; or a chat model and a speech model. With none, the cascade."
Models = Annotated[list[str] | None, Argument(help=MODELS, metavar="[MODEL]...", show_default=False)]
Format = Annotated[LoadFormat | None, Option(help="dummy: random weights, from config.json alone.")]
Deploy = Annotated[Path | None, Option(exists=True, dir_okay=False, help="A YAML file.")]
DataDir = Annotated[str | None, Option(help="Where cloned voices are kept.", show_default="~/.local/share/omnitriton")]
Domains = Annotated[
    list[str] | None,
    Option("--allowed-media-domain", help="Media URLs may point here, as cdn.example.com or *.example.com. Repeat it."),
]
Ranks = Annotated[int | None, Option(min=1, help="Split the model's largest decoder over this many devices.")]
ByExpert = Annotated[bool, Option("--enable-expert-parallel", help="Give each of those devices whole experts.")]
DrainTime = Annotated[float, Option(min=0, help="How long open streams may go on after SIGTERM.")]
BodySize = Annotated[int, Option(min=1, help="The largest request that the gateway reads.")]


def serve(
    models: Models = None,
    host: str = "127.0.0.1",
    port: Annotated[int, Option(help="The gateway's.")] = 8080,
    triton_port: Annotated[int, Option(help="Triton's HTTP port. gRPC and metrics take the next two.")] = 8000,
    load_format: Format = None,
    deploy_config: Deploy = None,
    data_dir: DataDir = None,
    api_key: ApiKey = None,
    domains: Domains = None,
    max_body_mb: BodySize = 128,
    tensor_parallel_size: Ranks = None,
    enable_expert_parallel: ByExpert = False,
    drain_seconds: DrainTime = 300,
) -> None:
    """Start Triton and the gateway, and restart Triton if a stage dies."""
    settings = repository.resolve(
        models or (),
        deploy_config,
        load_format=load_format and load_format.value,
        data_dir=data_dir,
        tensor_parallel_size=tensor_parallel_size,
        enable_expert_parallel=enable_expert_parallel,
    )
    launcher = _launcher()
    door = launcher.Door(host, port, api_key, domains or (), max_body_mb)
    arranged = bool(deploy_config) or any(map(is_deploy_file, models or ()))
    launcher.serve(settings, door, triton_port, drain_seconds, note, place=not arranged)


def gateway(
    url: Annotated[
        list[str] | None,
        Option(
            help="A Triton's gRPC address, or dns+NAME:PORT for all of a name's. Repeat it for several.",
            show_default=DEFAULT_URL,
        ),
    ] = None,
    host: str = "127.0.0.1",
    port: int = 8080,
    prefix: Prefix = "",
    api_key: ApiKey = None,
    domains: Domains = None,
    max_body_mb: BodySize = 128,
    drain_seconds: DrainTime = 300,
) -> None:
    """Start the gateway alone, in front of Triton servers elsewhere."""
    launcher = _launcher()
    door = launcher.Door(host, port, api_key, domains or (), max_body_mb)
    launcher.gateway(url or [DEFAULT_URL], prefix, door, drain_seconds, note)


def _launcher() -> ModuleType:
    try:
        return importlib.import_module("omnitriton.launch.serve")
    except ModuleNotFoundError as error:
        raise SetupError(f"{error.name} is missing: serving needs omnitriton's `all` extra") from None


def build(
    output: Annotated[Path, Option("--output", "-o", file_okay=False, help="The repository's folder.")],
    models: Models = None,
    prefix: Prefix = "",
    load_format: Format = None,
    deploy_config: Deploy = None,
    data_dir: DataDir = None,
    tensor_parallel_size: Ranks = None,
    enable_expert_parallel: ByExpert = False,
) -> None:
    """Write a model repository for any Triton whose Python has omnitriton."""
    settings = repository.resolve(
        models or (),
        deploy_config,
        load_format=load_format and load_format.value,
        data_dir=data_dir,
        tensor_parallel_size=tensor_parallel_size,
        enable_expert_parallel=enable_expert_parallel,
    )
    repository.build(output, settings, prefix)
    names = " and ".join(filter(None, [settings.model, settings.image_model]))
    note(f"Wrote {output} for {names}. Serve it with tritonserver --model-repository.")


def health(url: Url = DEFAULT_URL, prefix: Prefix = "") -> None:
    """Print a running server's capabilities and stages. Fails unless all are alive."""
    with Client(url, prefix=prefix, timeout=10) as client:
        status = client.status()
    print(json.dumps(status, indent=2))
    raise typer.Exit(0 if status["healthy"] else 1)
