"""The `omnitriton` command."""

import json
import sys
import time
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress
from typer import Argument, Option

from omnitriton.bench import load, summary
from omnitriton.client import SAMPLE_RATE, Chunk, Client, OmnitritonError, Stream
from omnitriton.client.clients import DEFAULT_URL
from omnitriton.errors import SetupError
from omnitriton.launch import repository

SOUND_FILES = (".wav", ".flac", ".ogg", ".mp3")

app = typer.Typer(
    help="Models that hear, see and speak, on Triton Inference Server.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
LoadFormat = Enum("LoadFormat", {"auto": "auto", "dummy": "dummy"})
Task = Enum("Task", {"chat": "chat", "text": "text", "speech": "speech"})


def _sound_file(path: Path | None) -> Path | None:
    if path and path.suffix.lower() not in SOUND_FILES:
        raise typer.BadParameter(f"the name must end in one of {', '.join(SOUND_FILES)}")
    if path and not path.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {path.parent}")
    return path


Model = Annotated[str | None, Argument(help="A hub id or a folder. With none, the cascade.", show_default=False)]
Format = Annotated[LoadFormat | None, Option(help="dummy: random weights, from config.json alone.")]
Url = Annotated[str, Option(help="Triton's gRPC address.")]
Prefix = Annotated[str, Option(help="What comes before every model's name.", show_default=False)]
Voice = Annotated[str | None, Option(help="One of those that `omnitriton health` lists.")]
Seed = Annotated[int | None, Option(help="The same seed gives the same result.")]
MediaFile = Annotated[Path | None, Option(exists=True, dir_okay=False)]


def note(text: str) -> None:
    """For the person, apart from the result."""
    print(text, file=sys.stderr, flush=True)


@app.command()
def serve(
    model: Model = None,
    host: str = "127.0.0.1",
    port: Annotated[int, Option(help="The gateway's.")] = 8080,
    triton_port: Annotated[int, Option(help="Triton's HTTP port. gRPC and metrics take the next two.")] = 8000,
    load_format: Format = None,
) -> None:
    """Start Triton and the gateway."""
    try:
        from omnitriton.launch import serve
    except ModuleNotFoundError as error:
        raise SetupError(f"{error.name} is missing: serving needs omnitriton's `all` extra") from None
    settings = repository.resolve({"model": model, "load_format": load_format.name if load_format else None})
    serve.serve(settings, host, port, triton_port, note)


@app.command()
def build(
    output: Annotated[Path, Option("--output", "-o", file_okay=False, help="The repository's folder.")],
    model: Model = None,
    prefix: Prefix = "",
    load_format: Format = None,
) -> None:
    """Write a model repository for any Triton whose Python has omnitriton."""
    settings = repository.resolve({"model": model, "load_format": load_format.name if load_format else None})
    repository.build(output, settings, prefix)
    note(f"Wrote {output} for {settings.model}. Serve it with tritonserver --model-repository.")


@app.command()
def chat(
    text: Annotated[str | None, Argument(help="With no text and no file, a conversation at the terminal.")] = None,
    audio: MediaFile = None,
    image: Annotated[list[Path] | None, Option(exists=True, dir_okay=False, help="May be repeated.")] = None,
    video: MediaFile = None,
    output: Annotated[
        Path | None, Option("--output", "-o", callback=_sound_file, help="Speak the reply into this file.")
    ] = None,
    voice: Voice = None,
    system: Annotated[str | None, Option(help="The system prompt.")] = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    seed: Seed = None,
    url: Url = DEFAULT_URL,
    prefix: Prefix = "",
) -> None:
    """Ask a running server, and show the reply as it streams."""
    messages = [{"role": "system", "content": system}] if system else []
    options: dict[str, Any] = {"audio": audio, "image": image, "video": video, "voice": voice, "seed": seed}
    options |= {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "modalities": ["text", "audio"] if output else ["text"],
    }
    with Client(url, prefix=prefix) as client:
        for question in [text or ""] if text is not None or audio or image or video else _typed_lines():
            messages.append({"role": "user", "content": question})
            reply = show(client.chat(messages=messages, **options), output)
            messages.append({"role": "assistant", "content": reply.text})


@app.command()
def say(
    text: str,
    output: Annotated[Path, Option("--output", "-o", callback=_sound_file)] = Path("speech.wav"),
    voice: Voice = None,
    seed: Seed = None,
    url: Url = DEFAULT_URL,
    prefix: Prefix = "",
) -> None:
    """Speak a text into a file."""
    with Client(url, prefix=prefix) as client:
        show(client.speak(text, voice=voice, seed=seed), output)


@app.command()
def health(url: Url = DEFAULT_URL, prefix: Prefix = "") -> None:
    """Print a running server's capabilities and stages. Fails unless all are alive."""
    with Client(url, prefix=prefix, timeout=10) as client:
        status = client.status()
    print(json.dumps(status, indent=2))
    raise typer.Exit(0 if status["healthy"] else 1)


@app.command()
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
    rows, kind = [], task.value
    for count in streams or [1]:
        workload = load.Workload(kind, count, requests, words, tokens, frames)
        with Progress(console=Console(stderr=True), transient=True) as progress:
            bar = progress.add_task(f"{count} at once", total=count * requests)
            timings = load.run(url, prefix, workload, lambda ended, bar=bar: progress.update(bar, completed=ended))
        rows.append(summary.summarise(workload, timings))
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        Console().print(summary.table(rows))
    if errors := [error for row in rows for error in row["errors"]]:
        raise OmnitritonError(f"some requests failed: {errors[0]}")


def show(stream: Stream, output: Path | None) -> Chunk:
    """Prints the text as it comes, and saves the speech."""
    started, first_audio, chunks = time.monotonic(), 0.0, []
    for chunk in stream:
        print(chunk.text, end="", flush=True)
        first_audio = first_audio or (time.monotonic() - started if len(chunk.audio) else 0.0)
        chunks.append(chunk)
    if (reply := Chunk.join(chunks)).text:
        print(flush=True)
    if reply.finish_reason == "length":
        note("The reply was cut at its length limit.")
    if output:
        reply.save(output)
        note(
            f"Saved {len(reply.audio) / SAMPLE_RATE:.1f} s of speech to {output}; the first came after {first_audio:.2f} s."
        )
    return reply


def _typed_lines() -> Iterator[str]:
    while True:
        try:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line
        except EOFError:
            return


def main() -> None:
    try:
        app()
    except (SetupError, OmnitritonError, OSError) as error:
        sys.exit(f"omnitriton: {error}")
