"""The command that asks a running server for pictures or a video."""

import re
import secrets
import time
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress
from typer import Argument, Option

from omnitriton.cli.options import MediaFile, Prefix, Seed, Url, note
from omnitriton.client import Client
from omnitriton.sdk.clients import DEFAULT_URL

Output = Annotated[Path | None, Option("--output", "-o", help="picture.png or video.mp4, if not given.")]


def draw(
    prompt: Annotated[str, Argument(show_default=False)],
    output: Output = None,
    image: Annotated[list[Path] | None, Option(exists=True, dir_okay=False, help="To edit; may be repeated.")] = None,
    mask: Annotated[Path | None, Option(exists=True, dir_okay=False, help="Clear or white where to redraw.")] = None,
    video: MediaFile = None,
    size: Annotated[str | None, Option(metavar="WIDTHxHEIGHT")] = None,
    count: Annotated[int, Option("--count", "-n", help="Of pictures. Their files are numbered.")] = 1,
    steps: int | None = None,
    negative_prompt: str | None = None,
    guidance_scale: float | None = None,
    true_cfg_scale: Annotated[float | None, Option(help="Qwen-Image's guidance.")] = None,
    guidance_scale_2: Annotated[float | None, Option(help="For the second of two DiTs.")] = None,
    boundary_ratio: Annotated[float | None, Option(help="The noise level at which the second takes over.")] = None,
    flow_shift: float | None = None,
    strength: Annotated[float | None, Option(help="How much of --image is redrawn, up to 1.")] = None,
    lora: Annotated[str | None, Option(help="One of the server's adapters.")] = None,
    lora_scale: float | None = None,
    frames: int | None = None,
    seconds: float | None = None,
    fps: int | None = None,
    seed: Seed = None,
    url: Url = DEFAULT_URL,
    prefix: Prefix = "",
    audio: Annotated[list[Path] | None, Option(exists=True, dir_okay=False, help="A voice for each --image.")] = None,
) -> None:
    """Draw or edit a picture, or make a video, whichever the server's model does."""
    seed = secrets.randbits(31) if seed is None else seed
    options: dict[str, Any] = {"image": image, "mask": mask, "n": count, "seed": seed, **_sides(size)}
    options |= {"num_inference_steps": steps, "strength": strength, "lora": lora, "lora_scale": lora_scale}
    options |= {"negative_prompt": negative_prompt, "guidance_scale": guidance_scale, "true_cfg_scale": true_cfg_scale}
    options |= {"guidance_scale_2": guidance_scale_2, "boundary_ratio": boundary_ratio, "flow_shift": flow_shift}
    options |= {"num_frames": frames, "seconds": seconds, "fps": fps}
    with Client(url, prefix=prefix) as client:
        makes_video = bool(video or audio) or "video" in client.status().get("fronts", ())
        paths = _paths(output, Path("video.mp4" if makes_video else "picture.png"), count)
        started = time.monotonic()
        with Progress(console=Console(stderr=True)) as progress:
            bar = progress.add_task("Drawing", total=1)
            rewritten = ""
            ask = partial(client.film, video=video, audio=audio) if makes_video else client.draw
            for chunk in ask(prompt, **options):
                progress.update(bar, completed=chunk.progress)
                rewritten += chunk.text
    if rewritten:
        print(rewritten)
    for path, file in zip(paths, chunk.images or [chunk.video], strict=True):
        path.write_bytes(file)
    if chunk.finish_reason == "length":
        note("The prompt, or what the model made of it, was cut at a length limit.")
    note(f"Saved {', '.join(map(str, paths))} after {time.monotonic() - started:.1f} s, with seed {seed}.")


def _sides(size: str | None) -> dict[str, int]:
    if size is None:
        return {}
    if not (sides := re.fullmatch(r"(\d{1,9})[xX](\d{1,9})", size)):
        raise typer.BadParameter(f"expected a size such as 1024x768, not {size!r}", param_hint="--size")
    return {"width": int(sides[1]), "height": int(sides[2])}


def _paths(output: Path | None, usual: Path, count: int) -> list[Path]:
    """Checked before the work, which may take minutes."""
    path = output or usual
    if path.suffix.lower() != usual.suffix:
        raise typer.BadParameter(f"the name must end in {usual.suffix}", param_hint="--output")
    if not path.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {path.parent}", param_hint="--output")
    return [path] if count == 1 else [path.with_stem(f"{path.stem}-{at + 1}") for at in range(count)]
