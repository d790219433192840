"""BAGEL's figures in docs/performance.md, and a check of its fast path."""

import io
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from PIL import Image

from omnitriton.bench.photos import photo
from omnitriton.bench.workload import Workload
from omnitriton.client import Client
from omnitriton.families import registry
from omnitriton.launch import repository
from omnitriton.loading.memory import shared_bytes
from tools.bench import images, media_rows
from tools.bench.serving import RUNS, measure, served
from tools.bench.small_cards import within
from tools.checkpoints import tiny_bagel

CARD = 46  # GiB
TEXT = Workload("text", requests=4, words=92, tokens=128)
SEEING = replace(media_rows.PICTURE, task="text", requests=4)


def report(label: str, timing: images.Timing) -> None:
    steps = f"its first and last steps end at {timing.first_step:.2f} and {timing.last_step:.2f}"
    print(f"{label}: {timing.seconds:.2f} s; {steps}", flush=True)


def pictures(folder: Path) -> None:
    limit = f"{CARD}GiB"
    settings = repository.resolve([str(tiny_bagel.describe(folder))], gpu_memory=limit)
    shared = shared_bytes(registry.memory_plan(settings, assumed=True).needs().values())
    with within(CARD, shared), served(folder, gpu_memory=limit) as target:
        for number in range(RUNS):
            report("A picture", images.draw(target.url, number, images.LARGE, {}))
        edit = {"image": photo(images.LARGE, images.LARGE, Random(0))}
        report("An edit", images.draw(target.url, RUNS, images.LARGE, edit))
        started = time.monotonic()
        with ThreadPoolExecutor(images.CLIENTS) as pool:
            list(pool.map(lambda number: images.draw(target.url, number, images.SMALL, {}), range(images.CLIENTS)))
        print(f"At 512, {60 * images.CLIENTS / (time.monotonic() - started):.1f} a minute", flush=True)
        measure(target, [TEXT, replace(TEXT, streams=32, requests=2), SEEING])


def _outputs(folder: Path, **settings: str) -> list[Any]:
    with served(folder, load_format="auto", **settings) as target, Client(target.url) as client:
        edit = {"image": photo(1000, 1000, Random(0))}
        asks = [client.draw("a red fox", seed=1, width=256, height=192, **more) for more in ({}, edit)]
        made = [np.asarray(Image.open(io.BytesIO(ask.result().images[0])), float) for ask in asks]
        return [*made, client.chat("what is this", image=photo(640, 480, Random(1)), max_tokens=16).result().text]


def checks(folder: Path) -> None:
    """The tiny checkpoint on the GPU, against float32 on the CPU."""
    *wanted, words = _outputs(tiny_bagel.write(folder), device="cpu")
    for dtype, most in ("float32", 0.5), ("bfloat16", 4):
        *made, text = _outputs(folder, dtype=dtype)
        gaps = [np.abs(one - other).mean() for one, other in zip(made, wanted, strict=True)]
        print(f"{dtype}: a picture and an edit are {gaps[0]:.2f} and {gaps[1]:.2f} grey levels away;", end=" ")
        print(f"their spread is {wanted[0].std():.0f}; the same reply: {text == words}", flush=True)
        if max(gaps) > most or (dtype == "float32" and text != words):
            raise SystemExit("that is too far")
