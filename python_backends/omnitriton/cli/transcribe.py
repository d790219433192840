"""The command that turns recordings into transcripts and subtitles."""

import os
from collections import Counter
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress
from typer import Argument, Option

from omnitriton.cli.options import Prefix, Url, note
from omnitriton.client import Chunk, Client, OmnitritonError
from omnitriton.sdk.clients import DEFAULT_URL
from omnitriton.sdk.results import Unreachable
from omnitriton.text import subtitles

NO_TIMESTAMPS = "sampling_parameters.timestamps: "  # begins the refusal of a server that has none


class Format(str, Enum):
    txt = "txt"
    srt = "srt"
    vtt = "vtt"
    json = "json"


Output = Annotated[
    str,
    Option("--output", "-o", metavar="PATH", help="A file, a folder for several, or - for standard output."),
]
ChosenFormat = Annotated[
    Format | None, Option("--format", "-f", help="By the output's extension if not given, and otherwise txt.")
]


def transcribe(
    files: Annotated[list[Path], Argument(metavar="FILE...", readable=False, help="Recordings or videos.")],
    output: Output = "-",
    chosen: ChosenFormat = None,
    language: Annotated[str | None, Option(help="Such as en, or en,de for either. Detected if not given.")] = None,
    prompt: Annotated[str | None, Option(help="Names and terms, as they should be spelled.")] = None,
    translate: Annotated[bool, Option("--translate", help="Write it in English.")] = False,
    url: Url = DEFAULT_URL,
    prefix: Prefix = "",
) -> None:
    """Write the words of recordings, as text or as subtitles."""
    files = list(dict.fromkeys(files))
    kind, targets = _plan(files, output, chosen)
    options: dict[str, Any] = {"language": language, "prompt": prompt}
    if translate:
        options["task"] = "translate"
    failed = False
    with Client(url, prefix=prefix) as client:
        for file, target in zip(files, targets, strict=True):
            try:
                reply = _transcript(client, file, kind, options)
                _deliver(reply, file, kind, target, labelled=len(files) > 1)
            except (Unreachable, BrokenPipeError):
                raise
            except (OmnitritonError, OSError) as error:
                note(f"omnitriton: {file}: {str(error).removeprefix('audio: ')}")
                failed = True
    raise typer.Exit(int(failed))


def _plan(files: list[Path], output: str, chosen: Format | None) -> tuple[Format, list[Path | None]]:
    """The format, and where each transcript goes: None is standard output. Checked before the work."""
    path = Path(output)
    kind = chosen or Format.txt
    if output == "-":
        if len(files) > 1 and kind.value in subtitles.WRITERS:
            raise _bad_output("several files' subtitles need a folder")
        return kind, [None] * len(files)
    if path.is_dir() or output.endswith("/"):
        path.mkdir(parents=True, exist_ok=True)
        stems = Counter(file.stem for file in files)
        targets = [path / f"{file.stem if stems[file.stem] == 1 else file.name}.{kind.value}" for file in files]
    elif len(files) > 1:
        raise _bad_output("several files need a folder: end its name with / to have it made")
    else:
        kind = chosen or _format_of(path)
        targets = [path]
    _check(targets, files)
    return kind, [*targets]


def _format_of(path: Path) -> Format:
    try:
        return Format(path.suffix.lower().removeprefix("."))
    except ValueError:
        raise _bad_output("the name must end in .txt, .srt, .vtt or .json, unless --format is given") from None


def _check(targets: list[Path], files: list[Path]) -> None:
    inputs = {os.path.realpath(file) for file in files}
    for target, count in Counter(targets).items():
        if count > 1:
            raise _bad_output(f"{count} of the files have one name, and would all be written to {target}")
        if os.path.realpath(target) in inputs:
            raise _bad_output(f"{target} is one of the recordings")
        if not target.parent.is_dir():
            raise _bad_output(f"there is no folder {target.parent}")
        if target.exists() and not target.is_file():
            raise _bad_output(f"{target} is not a plain file")


def _bad_output(problem: str) -> typer.BadParameter:
    return typer.BadParameter(problem, param_hint="--output")


def _transcript(client: Client, file: Path, kind: Format, options: dict[str, Any]) -> Chunk:
    if kind is Format.txt:
        return _with_progress(client, file, options)
    try:
        return _with_progress(client, file, options | {"timestamps": "word"})
    except OmnitritonError as error:
        if not str(error).startswith(NO_TIMESTAMPS):
            raise
        if kind is not Format.json:
            raise OmnitritonError(f"subtitles need timestamps: {str(error).removeprefix(NO_TIMESTAMPS)}") from None
    return _with_progress(client, file, options)


def _with_progress(client: Client, file: Path, options: dict[str, Any]) -> Chunk:
    chunks = []
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task(escape(file.name), total=1)
        for chunk in client.transcribe(file, **options):
            progress.update(bar, completed=chunk.progress)
            chunks.append(chunk)
    return Chunk.join(chunks)


def _deliver(reply: Chunk, file: Path, kind: Format, target: Path | None, labelled: bool) -> None:
    text = _rendered(reply, file, kind)
    if target:
        _save(text, target)
        note(f"Saved {target}." if reply.text else f"Saved {target}, though nobody speaks in {file}.")
    else:
        print(f"{_shown(file)}: {text}" if labelled and kind is Format.txt else text, end="", flush=True)
    if reply.finish_reason == "length":
        note(f"Some of the transcript of {file} was cut at a length limit.")


def _rendered(reply: Chunk, file: Path, kind: Format) -> str:
    if kind is Format.txt:
        return reply.text + "\n"
    if kind is Format.json:
        fields = {key: getattr(reply, key) for key in ("text", "language", "duration", "segments")}
        return msgspec.json.encode({"file": _shown(file), **fields}).decode() + "\n"
    return subtitles.WRITERS[kind.value](reply.segments)


def _shown(file: Path) -> str:
    """A file's name need not be UTF-8."""
    return os.fsencode(file).decode(errors="replace")


def _save(text: str, target: Path) -> None:
    """The file gets its name only when it is whole."""
    target = target.resolve()
    draft = target.with_name(f".omnitriton-{os.getpid()}.partial")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
