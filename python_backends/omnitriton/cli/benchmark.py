"""`omnitriton bench`."""

import json
import re
from dataclasses import replace
from enum import Enum
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.progress import Progress, TaskID
from typer import BadParameter, Option

from omnitriton.bench import load, summary
from omnitriton.bench.target import Target
from omnitriton.bench.workload import QUESTION, Seconds, Size, Workload
from omnitriton.cli.options import ApiKey, Prefix
from omnitriton.client import OmnitritonError
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.lazy import lazy
from omnitriton.sdk.clients import DEFAULT_URL

save = lazy("omnitriton.bench.plot:save")


PICTURES = (".png", ".svg", ".pdf")
LONGEST_AUDIO = 36_000  # seconds
LONGEST_SIDE = 16_384  # pixels
TASKS_OF = {  # the tasks that each of these flags goes with
    "audio": ("chat", "text", "transcribe"),
    "image": ("chat", "text"),
    "turns": ("chat", "text"),
    "ref-audio": ("speech",),
    "structured": ("chat", "text"),
}


class Task(str, Enum):
    chat = "chat"
    text = "text"
    speech = "speech"
    transcribe = "transcribe"


class Detail(str, Enum):
    auto = "auto"
    low = "low"
    high = "high"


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
    tokens: Annotated[
        int | None, Option(min=1, help="Force replies, or each 30 s of a transcript, to this length.")
    ] = None,
    frames: Annotated[int | None, Option(min=1, help="Force speech of this many 80 ms frames.")] = None,
    audio: Annotated[
        str | None, Option(metavar="SECONDS", help="Send a recording, of a length such as 600 or 3-8.")
    ] = None,
    image: Annotated[str | None, Option(metavar="SIZE", help="Send a photo, of a size such as 1024x768.")] = None,
    detail: Annotated[Detail | None, Option(help="How closely the photo is looked at.")] = None,
    turns: Annotated[int | None, Option(min=2, help="Hold conversations of this many turns.")] = None,
    ref_audio: Annotated[
        str | None, Option(metavar="SECONDS", help="Send a clip to clone, of a length such as 4-12.")
    ] = None,
    structured: Annotated[bool, Option("--structured", help="Hold replies to a JSON schema.")] = False,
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
    flags = {"audio": audio, "image": image, "turns": turns, "ref-audio": ref_audio, "structured": structured}
    for flag, given in flags.items():
        if given and task.value not in TASKS_OF[flag]:
            raise BadParameter(f"--{flag} needs --task {' or '.join(TASKS_OF[flag])}")
    if detail and not image:
        raise BadParameter("--detail needs --image")
    workload = Workload(
        task.value,
        words=words,
        tokens=tokens,
        frames=frames,
        audio=_seconds("--audio", audio) or (QUESTION if task is Task.transcribe else None),
        image=_size(image),
        detail=detail.value if detail else None,
        turns=turns or 1,
        ref_audio=_seconds("--ref-audio", ref_audio),
        structured=structured,
    )
    target = Target(url, prefix, api_key)
    for package, needed in (("matplotlib", plot), ("PIL", image), ("aiohttp", target.is_gateway)):
        if needed and not find_spec(package):
            raise SetupError(f"{package} is missing: install omnitriton's `bench` extra")
    workloads = [replace(workload, requests=requests or max(4, round(20 * each)), rate=each) for each in rate or ()]
    workloads = workloads or [replace(workload, streams=count, requests=requests or 4) for count in streams or [1]]
    rows = [_measure(target, each) for each in workloads]
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        Console().print(summary.table(rows))
    if plot:
        save(rows, plot)
    if errors := [error for row in rows for error in row["errors"]]:
        raise OmnitritonError(f"some requests failed: {errors[0]}")


def _seconds(flag: str, text: str | None) -> Seconds | None:
    if text is None:
        return None
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)(?:-(\d+(?:\.\d+)?))?", text):
        seconds = Seconds(float(match[1]), float(match[2] or match[1]))
        if 0.1 <= seconds.shortest <= seconds.longest <= LONGEST_AUDIO:
            return seconds
    raise BadParameter(f"{flag} takes seconds from 0.1 to {LONGEST_AUDIO}, such as 600 or 3-8")


def _size(text: str | None) -> Size | None:
    if text is None:
        return None
    if match := re.fullmatch(r"(\d+)x(\d+)", text):
        size = Size(int(match[1]), int(match[2]))
        if 1 <= min(size) <= max(size) <= LONGEST_SIDE:
            return size
    raise BadParameter(f"--image takes a size such as 1024x768, with sides up to {LONGEST_SIDE}")


def _measure(target: Target, workload: Workload) -> dict[str, Any]:
    label = f"{workload.rate:g} a second" if workload.rate else f"{workload.streams} at once"
    with Progress(console=Console(stderr=True), transient=True) as progress:
        bar = progress.add_task(label, total=workload.total)
        return summary.summarise(workload, load.run(target, workload, partial(_show_progress, progress, bar)))


def _show_progress(progress: Progress, bar: TaskID, ended: int) -> None:
    progress.update(bar, completed=ended)
