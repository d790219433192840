"""The commands of whoever runs a server."""

import json
import os
from enum import Enum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from omnitriton.cli.options import ApiKey, Prefix, Url, note
from omnitriton.client import Client
from omnitriton.families import registry
from omnitriton.launch import checks, planning, repository
from omnitriton.launch.configuration import is_deploy_file
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.lazy import lazy
from omnitriton.sdk.clients import DEFAULT_URL

launcher = lazy("omnitriton.launch.serve")


class LoadFormat(str, Enum):
    auto = "auto"
    dummy = "dummy"


class Quantization(str, Enum):
    fp8 = "fp8"
    int8 = "int8"


MODELS = (
    "A hub id (or id@revision), a folder or a deploy file; or a chat model and a speech model. With none, the cascade."
)
Models = Annotated[list[str] | None, Argument(help=MODELS, metavar="[MODEL]...", show_default=False)]
Format = Annotated[LoadFormat | None, Option(help="dummy: random weights, from config.json alone.")]
Deploy = Annotated[Path | None, Option(exists=True, dir_okay=False, help="A YAML file.")]
DataDir = Annotated[str | None, Option(help="Where cloned voices are kept.", show_default="~/.local/share/omnitriton")]
Domains = Annotated[
    list[str] | None,
    Option("--allowed-media-domain", help="Media URLs may point here, as cdn.example.com or *.example.com. Repeat it."),
]
ClientStreams = Annotated[
    int | None, Option(min=1, help="The most streams that one address has at once. Its others wait in the gateway.")
]
Origins = Annotated[
    list[str] | None,
    Option("--allowed-origin", help="Web pages here may call the gateway, as https://app.example.com or *. Repeat it."),
]
Ranks = Annotated[int | None, Option(min=1, help="Split the model's largest decoder over this many devices.")]
ByExpert = Annotated[bool, Option("--enable-expert-parallel", help="Give each of those devices whole experts.")]
DrainTime = Annotated[float, Option(min=0, help="How long open streams may go on after SIGTERM.")]
BodySize = Annotated[int, Option(min=1, help="The largest request that the gateway reads.")]
LlmUrl = Annotated[
    str | None,
    Option(
        help="Think with an LLM that is served elsewhere: an OpenAI base URL, or a Triton's grpc://HOST:PORT. "
        "Its key is read from OMNITRITON_LLM_API_KEY."
    ),
]
LlmModel = Annotated[str | None, Option(help="That LLM's name there.")]
LlmTokenizer = Annotated[str | None, Option(help="For an LLM in a Triton, the checkpoint with its chat template.")]
ServedName = Annotated[str | None, Option(help="What clients call the model, in place of its hub id or folder.")]
Quantise = Annotated[Quantization | None, Option(help="Quantise the model's largest decoder, or its DiT, as it loads.")]
GPU_MEMORY = "The most of each card that all our processes take together, such as 20GiB."
GpuMemory = Annotated[str | None, Option(help=GPU_MEMORY, metavar="SIZE")]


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
    origins: Origins = None,
    max_streams_per_client: ClientStreams = None,
    llm_url: LlmUrl = None,
    llm_model: LlmModel = None,
    llm_tokenizer: LlmTokenizer = None,
    served_model_name: ServedName = None,
    quantization: Quantise = None,
    gpu_memory: GpuMemory = None,
) -> None:
    """Start Triton and the gateway, and restart Triton if a stage dies."""
    settings = repository.resolve(
        models or (),
        deploy_config,
        load_format=load_format and load_format.value,
        data_dir=data_dir,
        tensor_parallel_size=tensor_parallel_size,
        enable_expert_parallel=enable_expert_parallel,
        llm_url=llm_url,
        llm_model=llm_model,
        llm_tokenizer=llm_tokenizer,
        served_model_name=served_model_name,
        quantization=quantization and quantization.value,
        gpu_memory=gpu_memory,
    )
    options = launcher.GatewayOptions(
        host, port, api_key, domains or (), max_body_mb, origins or (), max_streams_per_client
    )
    arranged = bool(deploy_config) or any(map(is_deploy_file, models or ()))
    launcher.serve(settings, options, triton_port, drain_seconds, note, place=not arranged)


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
    origins: Origins = None,
    max_streams_per_client: ClientStreams = None,
) -> None:
    """Start the gateway alone, in front of Triton servers elsewhere."""
    options = launcher.GatewayOptions(
        host, port, api_key, domains or (), max_body_mb, origins or (), max_streams_per_client
    )
    launcher.gateway(url or [DEFAULT_URL], prefix, options, drain_seconds, note)


def build(
    output: Annotated[Path, Option("--output", "-o", file_okay=False, help="The repository's folder.")],
    models: Models = None,
    prefix: Prefix = "",
    load_format: Format = None,
    deploy_config: Deploy = None,
    data_dir: DataDir = None,
    tensor_parallel_size: Ranks = None,
    enable_expert_parallel: ByExpert = False,
    llm_url: LlmUrl = None,
    llm_model: LlmModel = None,
    llm_tokenizer: LlmTokenizer = None,
    served_model_name: ServedName = None,
    quantization: Quantise = None,
    gpu_memory: GpuMemory = None,
) -> None:
    """Write a model repository for any Triton whose Python has omnitriton."""
    settings = repository.resolve(
        models or (),
        deploy_config,
        load_format=load_format and load_format.value,
        data_dir=data_dir,
        tensor_parallel_size=tensor_parallel_size,
        enable_expert_parallel=enable_expert_parallel,
        llm_url=llm_url,
        llm_model=llm_model,
        llm_tokenizer=llm_tokenizer,
        served_model_name=served_model_name,
        quantization=quantization and quantization.value,
        gpu_memory=gpu_memory,
    )
    unread = not find_spec("huggingface_hub")
    if unread:
        note("Without omnitriton's `server` extra the checkpoints cannot be checked, so every model is written.")
    else:
        checks.check(settings)
    repository.build(output, settings, prefix, whole=unread)
    names = " and ".join(filter(None, [settings.llm_model or settings.model, settings.image_model]))
    note(f"Wrote {output} for {names}. Serve it with tritonserver --model-repository.")


def plan(
    models: Models = None,
    gpu_memory: GpuMemory = None,
    quantization: Quantise = None,
    deploy_config: Deploy = None,
    tensor_parallel_size: Ranks = None,
    enable_expert_parallel: ByExpert = False,
) -> None:
    """Print what each stage needs of a card, and what would make it fit. It needs no GPU and no weights."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it doubts the published configs
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    settings = repository.resolve(
        models or (),
        deploy_config,
        load_format=LoadFormat.dummy.value,
        gpu_memory=gpu_memory,
        quantization=quantization and quantization.value,
        tensor_parallel_size=tensor_parallel_size,
        enable_expert_parallel=enable_expert_parallel,
    )
    if not settings.gpu_memory:
        raise SetupError("say how much of a card there is, such as --gpu-memory 24GiB")
    report = planning.report(settings)
    print("\n".join(report.lines))
    raise typer.Exit(0 if report.fits else 1)


def download(
    models: Models = None,
    load_format: Format = None,
    deploy_config: Deploy = None,
    llm_url: LlmUrl = None,
    llm_model: LlmModel = None,
    llm_tokenizer: LlmTokenizer = None,
) -> None:
    """Fetch the checkpoints and voices that `serve` would, so that it can start with no network."""
    settings = repository.resolve(
        models or (),
        deploy_config,
        load_format=load_format and load_format.value,
        llm_url=llm_url,
        llm_model=llm_model,
        llm_tokenizer=llm_tokenizer,
    )
    checks.check(settings)
    registry.download(settings)
    note("Everything is on this machine. With HF_HUB_OFFLINE=1, the server will not ask the hub.")


def health(url: Url = DEFAULT_URL, prefix: Prefix = "") -> None:
    """Print a running server's capabilities and stages. Fails unless all are alive."""
    with Client(url, prefix=prefix, timeout=10) as client:
        status = client.status()
    print(json.dumps(status, indent=2))
    raise typer.Exit(0 if status["healthy"] else 1)
