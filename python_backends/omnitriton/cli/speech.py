"""The commands that talk to a running server."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import charset_normalizer
import numpy as np
import typer
from rich.console import Console
from rich.progress import Progress
from typer import Argument, Option

from omnitriton.cli.audiobook import Audiobook, m4b_writer
from omnitriton.cli.options import MediaFile, Prefix, Seed, Url, Voice, note
from omnitriton.client import SAMPLE_RATE, Chunk, Client
from omnitriton.protocol.parameters import Normalize
from omnitriton.sdk.clients import DEFAULT_URL
from omnitriton.sdk.results import sound_writer

SOUND_FILES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".m4b")
Speed = Annotated[float, Option(min=0.25, max=4, help="Keeps the pitch.")]
Rate = Annotated[int, Option(help="Of the file. `omnitriton health` gives the model's own as native_sample_rate.")]


def _is_audiobook(path: Path) -> bool:
    return path.suffix.lower() == ".m4b"


def _sound_file(path: Path | None) -> Path | None:
    if path and path.suffix.lower() not in SOUND_FILES:
        raise typer.BadParameter(f"the name must end in one of {', '.join(SOUND_FILES)}")
    if path and _is_audiobook(path) and not find_spec("av"):
        raise typer.BadParameter("an M4B needs PyAV: install omnitriton[m4b]")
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
    sample_rate: Rate = SAMPLE_RATE,
) -> None:
    """Ask a running server, and show the reply as it streams."""
    messages = [{"role": "system", "content": system}] if system else []
    options: dict[str, Any] = {"audio": audio, "image": image, "video": video, "voice": voice, "seed": seed}
    options |= {
        "speed": speed,
        "max_tokens": max_tokens,
        "temperature": temperature,
        "modalities": ["text", "audio"] if output else ["text"],
        **_asking_for(sample_rate),
    }
    with Client(url, prefix=prefix) as client:
        for question in [text or ""] if text is not None or audio or image or video else _typed_lines():
            messages.append({"role": "user", "content": question})
            reply = show(client.chat(messages=messages, **options), output, sample_rate=sample_rate)
            messages.append({"role": "assistant", "content": reply})


def say(
    text: Annotated[str | None, Argument(help="With - or none, standard input.", show_default=False)] = None,
    file: Annotated[Path | None, Option(exists=True, dir_okay=False, help="Read the text from here.")] = None,
    output: Annotated[
        Path, Option("--output", "-o", callback=_sound_file, help="An .m4b has a chapter for each heading.")
    ] = Path("speech.wav"),
    voice: Voice = None,
    speed: Speed = 1.0,
    language: str | None = None,
    normalize: Annotated[Normalize | None, Option(help="How much is rewritten before it is spoken.")] = None,
    instructions: Annotated[str | None, Option(help="How to speak, or what the voice is like.")] = None,
    ref_audio: MediaFile = None,
    ref_text: Annotated[str | None, Option(help="What the clip in --ref-audio says.")] = None,
    seed: Seed = None,
    url: Url = DEFAULT_URL,
    prefix: Prefix = "",
    sample_rate: Rate = SAMPLE_RATE,
) -> None:
    """Speak a text of any length into a file."""
    if text is not None and file:
        raise typer.BadParameter("give either a text or --file")
    is_typed = text not in (None, "-")
    whole = str(text) if is_typed else _read_text(file, asked=text == "-")
    options: dict[str, Any] = {"voice": voice, "language": language, "instructions": instructions}
    options |= {"ref_audio": ref_audio, "ref_text": ref_text, "speed": speed, "seed": seed}
    options |= {"normalize": normalize, "buffered": True, **_asking_for(sample_rate)}
    with Client(url, prefix=prefix) as client, Progress(console=Console(stderr=True), disable=is_typed) as progress:
        bar = progress.add_task("Speaking", total=1)
        speak: Callable[[str], Iterable[Chunk]] = partial(client.speak, **options)
        book = Audiobook(whole, output.stem) if _is_audiobook(output) and whole.strip() else None
        stream = book.spoken(speak, sample_rate) if book else speak(whole)
        show(stream, output, lambda fraction: progress.update(bar, completed=fraction), book, sample_rate)


def _asking_for(sample_rate: int) -> dict[str, int]:
    """An older server does not know the key."""
    return {} if sample_rate == SAMPLE_RATE else {"sample_rate": sample_rate}


def _read_text(file: Path | None, asked: bool) -> str:
    if not (file or asked) and sys.stdin.isatty():
        raise typer.BadParameter("give a text, --file, or text on standard input")
    data = file.read_bytes() if file else sys.stdin.buffer.read()
    if not (text := str(charset_normalizer.from_bytes(data).best() or "")).strip():
        raise typer.BadParameter(f"{file or 'standard input'} is empty, or is not plain text")
    return text


def show(
    stream: Iterable[Chunk],
    output: Path | None,
    on_progress: Callable[[float], None] = lambda _: None,
    book: Audiobook | None = None,
    sample_rate: int = SAMPLE_RATE,
) -> str:
    """Prints the text and saves the speech, as they come. Returns the text."""
    started = time.monotonic()
    first_audio = 0.0
    samples = 0
    text = ""
    with _saving(output, book, sample_rate) as write:
        for chunk in stream:
            print(chunk.text, end="", flush=True)
            text += chunk.text
            samples += len(chunk.audio)
            if len(chunk.audio):
                first_audio = first_audio or time.monotonic() - started
                write(chunk.audio)
            if chunk.progress or chunk.finish_reason:
                on_progress(chunk.progress or 1)
    print(end="\n" if text else "", flush=True)
    if chunk.finish_reason == "length":
        note("Some of the output was cut at a length limit.")
    if output:
        note(f"Saved {samples / sample_rate:.1f} s of speech to {output}; the first came after {first_audio:.2f} s.")
    return text


@contextmanager
def _saving(output: Path | None, book: Audiobook | None, rate: int) -> Iterator[Callable[[np.ndarray], None]]:
    """The file gets its name only when it is whole. After a failure, what was made stays beside it."""
    if not output:
        yield lambda _: None
        return
    draft = output.with_suffix(f".partial{output.suffix}")
    made = []
    try:
        with m4b_writer(draft, book, rate) if _is_audiobook(draft) else sound_writer(draft, rate) as write:

            def keep(samples: np.ndarray) -> None:
                made.append(len(samples))
                write(samples)

            yield keep
    except BaseException:
        if made:
            note(f"The first {sum(made) / rate:.1f} s are in {draft}.")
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
