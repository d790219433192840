"""DreamID-Omni's figures in docs/performance.md, and a check of its fast path."""

import io
import time
from pathlib import Path
from random import Random
from typing import Any

import av
import numpy as np

from omnitriton.bench.photos import photo
from omnitriton.bench.recordings import recording
from omnitriton.client import Client
from tools.bench.images import prompt
from tools.bench.serving import SMALL_SERVER, served
from tools.bench.small_cards import within
from tools.checkpoints import tiny_dreamid

CARD = 79  # GiB
ASKS = ((992, 512, 50), (1280, 704, 4))  # the makers' two sizes, and steps


def _person() -> dict[str, Any]:
    return {"image": photo(768, 1024, Random(0)), "audio": recording(4, 16_000, Random(0))}


def videos(folder: Path) -> None:
    with within(CARD), served(tiny_dreamid.describe(folder)) as target, Client(target.url) as client:
        for width, height, steps in ASKS:
            chunks = client.film(prompt(steps), **_person(), width=width, height=height, num_inference_steps=steps)
            started = time.monotonic()
            first, *_, last, whole = (time.monotonic() - started for _ in chunks)
            print(f"{width}x{height} in {steps} steps: {whole:.1f} s. The first step ends at {first:.1f} s,", end=" ")
            print(f"a later one takes {(last - first) / (steps - 1):.2f}, and the rest {whole - last:.1f}", flush=True)


def _film(folder: Path, **settings: str) -> tuple[np.ndarray, np.ndarray]:
    small: dict[str, Any] = {"seed": 1, "width": 96, "height": 64, "num_inference_steps": 6, "lossless": True}
    with served(folder, **SMALL_SERVER, **settings) as target, Client(target.url) as client:
        file = client.film("a man speaks", **_person(), **small).result().video
    with av.open(io.BytesIO(file), "r") as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    with av.open(io.BytesIO(file), "r") as container:
        return frames.astype(float), np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])


def checks(folder: Path) -> None:
    """The tiny checkpoint on the GPU, against float32 on the CPU. The sound has been through AAC."""
    wanted, wanted_sound = _film(tiny_dreamid.write(folder), device="cpu")
    for dtype, most, least in ("float32", 0.5, 0.98), ("bfloat16", 4, 0.9):
        frames, sound = _film(folder, dtype=dtype)
        gap = np.abs(frames - wanted).mean()
        likeness = np.corrcoef(sound, wanted_sound)[0, 1]
        print(f"{dtype}: {gap:.2f} grey levels away, of a spread of {wanted.std():.0f}; sound {likeness:.3f} alike")
        if gap > most or not likeness > least:
            raise SystemExit("that is too far")
