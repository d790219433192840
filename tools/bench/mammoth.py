"""MammothModa2's figures in docs/performance.md, and a check of its fast path."""

import io
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from PIL import Image

from omnitriton.bench.photos import photo
from omnitriton.client import Client
from tools.bench import images
from tools.bench.bagel import SEEING, TEXT, report
from tools.bench.serving import RUNS, SMALL_SERVER, measure, served
from tools.bench.small_cards import within
from tools.checkpoints import tiny_mammoth

CARD = 46  # GiB


def pictures(folder: Path) -> None:
    with within(CARD), served(tiny_mammoth.describe(folder), gpu_memory=f"{CARD}GiB") as target:
        for number in range(RUNS):
            report("A picture", images.draw(target.url, number, images.LARGE, {}))
        started = time.monotonic()
        with ThreadPoolExecutor(images.CLIENTS) as pool:
            list(pool.map(lambda number: images.draw(target.url, number, images.LARGE, {}), range(images.CLIENTS)))
        print(f"Eight at once, {60 * images.CLIENTS / (time.monotonic() - started):.1f} a minute", flush=True)
        measure(target, [TEXT, SEEING])


def _outputs(folder: Path, **settings: str) -> tuple[np.ndarray, str]:
    """Three pictures at once, so that pairs share steps."""
    greedy: dict[str, Any] = {"temperature": 0, "height": 192, "num_inference_steps": 8}
    with served(folder, **SMALL_SERVER, **settings) as target, Client(target.url) as client:
        asks = [client.draw(f"{count} red foxes", seed=count, width=32 * count, **greedy) for count in (3, 8, 11)]
        made = [np.asarray(Image.open(io.BytesIO(ask.result().images[0])), float).ravel() for ask in asks]
        reply = client.chat("what is this", image=photo(640, 480, Random(1)), max_tokens=16).result()
    return np.concatenate(made), reply.text


def checks(folder: Path) -> None:
    """The tiny checkpoint on the GPU, against float32 on the CPU. In bf16 some of a grid's tokens may differ."""
    wanted, words = _outputs(tiny_mammoth.write(folder), device="cpu")
    for dtype, most in ("float32", 0.5), ("bfloat16", 6):
        made, text = _outputs(folder, dtype=dtype)
        gap = np.abs(made - wanted).mean()
        print(
            f"{dtype}: {gap:.2f} grey levels away, of a spread of {wanted.std():.0f}; the same reply: {text == words}"
        )
        if gap > most or (dtype == "float32" and text != words):
            raise SystemExit("that is too far")
