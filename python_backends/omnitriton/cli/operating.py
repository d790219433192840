"""The commands of whoever runs a server."""

import json
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress, TaskID
from typer import Argument, Option

from omnitriton.bench import load, summary
from omnitriton.cli.options import Prefix, Url, note
from omnitriton.client import Client, OmnitritonError
from omnitriton.client.clients import DEFAULT_URL
from omnitriton.errors import SetupError
from omnitriton.launch import repository


class LoadFormat(str, Enum):
    auto = "auto"
    dummy = "dummy"


class Task(str, Enum):
    chat = "chat"
    text = "text"
    speech = "speech"


MODELS = "A hub id, a folder or a deploy file; or a chat model and a speech model. With none, the cascade."
Models = Annotated[list[str] | None, Argument(help=MODELS, metavar="[MODEL]...", show_default=False)]
Format = Annotated[LoadFormat | None, Option(help="dummy: random weights, from config.json alone.")]
Deploy = Annotated[Path | None, Option(exists=True, dir_okay=False, help="A YAML file.")]
DataDir = Annotated[str | None, Option(help="Where cloned voices are kept.", show_default="~/.local/share/omnitriton")]


def serve(
    models: Models = None,
    host: str = "127.0.0.1",
    port: Annotated[int, Option(help="The gateway's.")] = 8080,
    triton_port: Annotated[int, Option(help="Triton's HTTP port. gRPC and metrics take the next two.")] = 8000,
    load_format: Format = None,
    deploy_config: Deploy = None,
    data_dir: DataDir = None,
) -> None:
    """Start Triton and the gateway."""
    try:
        from omnitriton.launch import serve
    except ModuleNotFoundError as error:
        raise SetupError(f"{error.name} is missing: serving needs omnitriton's `all` extra") from None
    settings = repository.resolve(
        models or (), deploy_config, load_format=load_format and load_format.value, data_dir=data_dir
    )
    serve.serve(settings, host, port, triton_port, note)


def build(
    output: Annotated[Path, Option("--output", "-o", file_okay=False, help="The repository's folder.")],
    models: Models = None,
    prefix: Prefix = "",
    load_format: Format = None,
    deploy_config: Deploy = None,
    data_dir: DataDir = None,
) -> None:
    """Write a model repository for any Triton whose Python has omnitriton."""
    settings = repository.resolve(
        models or (), deploy_config, load_format=load_format and load_format.value, data_dir=data_dir
    )
    repository.build(output, settings, prefix)
    note(f"Wrote {output} for {settings.model}. Serve it with tritonserver --model-repository.")


def health(url: Url = DEFAULT_URL, prefix: Prefix = "") -> None:
    """Print a running server's capabilities and stages. Fails unless all are alive."""
    with Client(url, prefix=prefix, timeout=10) as client:
        status = client.status()
    print(json.dumps(status, indent=2))
    raise typer.Exit(0 if status["healthy"] else 1)


def bench(
    task: Annotated[Task, Option(help="chat replies in text and speech; text in text alone.")] = Task.chat,
    streams: Annotated[list[int] | None, Option(min=1, help="Clients at once. Repeat it for several rows.")] = None,
    requests: Annotated[int, Option(min=1, help="For each client.")] = 4,
    words: Annotated[int | None, Option(min=1, help="Prompts of this many random words.")] = None,
    tokens: Annotated[int | None, Option(min=1, help="Force replies of this many tokens.")] = None,
    frames: Annotated[int | None, Option(min=1, help="Force speech of this many 80 ms frames.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    url: Url = DEFAULT_URL,
    prefix: Prefix = "",
) -> None:
    """Load a running server, and report throughput, first audio and gaps."""
    rows = []
    for count in streams or [1]:
        workload = load.Workload(task.value, count, requests, words, tokens, frames)
        with Progress(console=Console(stderr=True), transient=True) as progress:
            bar = progress.add_task(f"{count} at once", total=count * requests)
            timings = load.run(url, prefix, workload, partial(_show_progress, progress, bar))
        rows.append(summary.summarise(workload, timings))
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        Console().print(summary.table(rows))
    if errors := [error for row in rows for error in row["errors"]]:
        raise OmnitritonError(f"some requests failed: {errors[0]}")


def _show_progress(progress: Progress, bar: TaskID, ended: int) -> None:
    progress.update(bar, completed=ended)
