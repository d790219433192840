"""The commands that talk to a running server."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import charset_normalizer
import numpy as np
import typer
from rich.console import Console
from rich.progress import Progress
from typer import Argument, Option

from omnitriton.cli.options import MediaFile, Prefix, Seed, Url, Voice, note
from omnitriton.client import SAMPLE_RATE, Client, Stream
from omnitriton.client.clients import DEFAULT_URL
from omnitriton.client.results import sound_writer

SOUND_FILES = (".wav", ".flac", ".ogg", ".mp3")
Speed = Annotated[float, Option(min=0.25, max=4, help="Keeps the pitch.")]


def _sound_file(path: Path | None) -> Path | None:
    if path and path.suffix.lower() not in SOUND_FILES:
        raise typer.BadParameter(f"the name must end in one of {', '.join(SOUND_FILES)}")
    if path and not path.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {path.parent}")
    return path


def chat(
    text: Annotated[str | None, Argument(help="With no text and no file, a conversation at the terminal.")] = None,
    audio: MediaFile = None,
    image: Annotated[list[Path] | None, Option(exists=True, dir_okay=False, help="May be repeated.")] = None,
    video: MediaFile = None,
    output: Annotated[
        Path | None, Option("--output", "-o", callback=_sound_file, help="Speak the reply into this file.")
    ] = None,
    voice: Voice = None,
    speed: Speed = 1.0,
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
        "speed": speed,
        "max_tokens": max_tokens,
        "temperature": temperature,
        "modalities": ["text", "audio"] if output else ["text"],
    }
    with Client(url, prefix=prefix) as client:
        for question in [text or ""] if text is not None or audio or image or video else _typed_lines():
            messages.append({"role": "user", "content": question})
            reply = show(client.chat(messages=messages, **options), output)
            messages.append({"role": "assistant", "content": reply})


def say(
    text: Annotated[str | None, Argument(show_default=False)] = None,
    file: Annotated[Path | None, Option(exists=True, dir_okay=False, help="Read the text from here.")] = None,
    output: Annotated[Path, Option("--output", "-o", callback=_sound_file)] = Path("speech.wav"),
    voice: Voice = None,
    speed: Speed = 1.0,
    language: str | None = None,
    instructions: Annotated[str | None, Option(help="How to speak, or what the voice is like.")] = None,
    ref_audio: MediaFile = None,
    ref_text: Annotated[str | None, Option(help="What the clip in --ref-audio says.")] = None,
    seed: Seed = None,
    url: Url = DEFAULT_URL,
    prefix: Prefix = "",
) -> None:
    """Speak a text of any length into a file."""
    if (text is None) == (file is None):
        raise typer.BadParameter("give either a text or --file")
    if file and not (text := str(charset_normalizer.from_path(file).best() or "")):
        raise typer.BadParameter(f"{file} is empty, or is not plain text")
    who: dict[str, Any] = {"voice": voice, "instructions": instructions, "ref_audio": ref_audio, "ref_text": ref_text}
    with Client(url, prefix=prefix) as client, Progress(console=Console(stderr=True), disable=not file) as progress:
        bar = progress.add_task("Speaking", total=1)
        stream = client.speak(text or "", language=language, speed=speed, seed=seed, **who)
        show(stream, output, lambda fraction: progress.update(bar, completed=fraction))


def show(stream: Stream, output: Path | None, on_progress: Callable[[float], None] = lambda _: None) -> str:
    """Prints the text and saves the speech, as they come. Returns the text."""
    started, first_audio, samples, text = time.monotonic(), 0.0, 0, ""
    with _saving(output) as write:
        for chunk in stream:
            print(chunk.text, end="", flush=True)
            text, samples = text + chunk.text, samples + len(chunk.audio)
            if len(chunk.audio):
                first_audio = first_audio or time.monotonic() - started
                write(chunk.audio)
            if chunk.progress or chunk.finish_reason:
                on_progress(chunk.progress or 1)
    print(end="\n" if text else "", flush=True)
    if chunk.finish_reason == "length":
        note("Some of the output was cut at a length limit.")
    if output:
        note(f"Saved {samples / SAMPLE_RATE:.1f} s of speech to {output}; the first came after {first_audio:.2f} s.")
    return text


@contextmanager
def _saving(output: Path | None) -> Iterator[Callable[[np.ndarray], None]]:
    """The file gets its name only when it is whole. After a failure, what was made stays beside it."""
    if not output:
        yield lambda _: None
        return
    draft, made = output.with_suffix(f".partial{output.suffix}"), []
    try:
        with sound_writer(draft) as write:

            def keep(samples: np.ndarray) -> None:
                made.append(len(samples))
                write(samples)

            yield keep
    except BaseException:
        if made:
            note(f"The first {sum(made) / SAMPLE_RATE:.1f} s are in {draft}.")
        else:
            draft.unlink(missing_ok=True)
        raise
    draft.replace(output)


def _typed_lines() -> Iterator[str]:
    while True:
        try:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line
        except EOFError:
            return
