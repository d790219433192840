"""`omnitriton bench`."""

import json
from enum import Enum
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.progress import Progress, TaskID
from typer import BadParameter, Option

from omnitriton.bench import load, summary
from omnitriton.bench.callers import Target
from omnitriton.bench.workload import Workload
from omnitriton.cli.options import ApiKey, Prefix
from omnitriton.client import OmnitritonError
from omnitriton.client.clients import DEFAULT_URL
from omnitriton.errors import SetupError

PICTURES = (".png", ".svg", ".pdf")


class Task(str, Enum):
    chat = "chat"
    text = "text"
    speech = "speech"


def bench(
    task: Annotated[Task, Option(help="chat replies in text and speech; text in text alone.")] = Task.chat,
    streams: Annotated[list[int] | None, Option(min=1, help="Clients at once. Repeat it for several rows.")] = None,
    rate: Annotated[
        list[float] | None, Option(min=0.001, help="Requests a second, in place of --streams. Repeat it likewise.")
    ] = None,
    requests: Annotated[
        int | None, Option(min=1, help="For each client, or for each --rate.", show_default="4, or 20 seconds' worth")
    ] = None,
    words: Annotated[int | None, Option(min=1, help="Prompts of this many random words.")] = None,
    tokens: Annotated[int | None, Option(min=1, help="Force replies of this many tokens.")] = None,
    frames: Annotated[int | None, Option(min=1, help="Force speech of this many 80 ms frames.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    plot: Annotated[Path | None, Option(dir_okay=False, help="Also draw the rows into this file.")] = None,
    url: Annotated[str, Option(help="Triton's gRPC address, or the gateway's http:// one.")] = DEFAULT_URL,
    prefix: Prefix = "",
    api_key: ApiKey = None,
) -> None:
    """Load a running server, and report throughput, first audio and gaps."""
    if streams and rate:
        raise BadParameter("give --streams or --rate, not both")
    if plot and (plot.suffix.lower() not in PICTURES or not plot.parent.is_dir()):
        raise BadParameter(f"--plot takes a {', '.join(PICTURES)} file in a folder that exists")
    target, workload = Target(url, prefix, api_key), partial(Workload, words=words, tokens=tokens, frames=frames)
    for package, needed in (("matplotlib", plot), ("aiohttp", target.is_gateway)):
        if needed and not find_spec(package):
            raise SetupError(f"{package} is missing: install omnitriton's `bench` extra")
    workloads = [workload(task.value, 1, requests or max(4, round(20 * each)), rate=each) for each in rate or ()]
    workloads = workloads or [workload(task.value, count, requests or 4) for count in streams or [1]]
    rows = [_measure(target, each) for each in workloads]
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        Console().print(summary.table(rows))
    if plot:
        from omnitriton.bench.plot import save

        save(rows, plot)
    if errors := [error for row in rows for error in row["errors"]]:
        raise OmnitritonError(f"some requests failed: {errors[0]}")


def _measure(target: Target, workload: Workload) -> dict[str, Any]:
    label = f"{workload.rate:g} a second" if workload.rate else f"{workload.streams} at once"
    with Progress(console=Console(stderr=True), transient=True) as progress:
        bar = progress.add_task(label, total=workload.total)
        return summary.summarise(workload, load.run(target, workload, partial(_show_progress, progress, bar)))


def _show_progress(progress: Progress, bar: TaskID, ended: int) -> None:
    progress.update(bar, completed=ended)
