"""Ming-flash-omni's figures in docs/performance.md, and a check of its fast path."""

from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from omnitriton.bench.photos import photo
from omnitriton.bench.recordings import recording
from omnitriton.bench.workload import QUESTION, Workload
from omnitriton.client import Client
from tools.bench import media_rows
from tools.bench.serving import RUNS, SMALL_SERVER, measure, served
from tools.checkpoints import tiny_ming_flash

LAYERS = 8  # of 32. That is 45 GiB of weights, about what each of four ranks holds of the whole
TEXT = Workload("text", requests=4, words=92, tokens=128)
SPOKEN = Workload("chat", requests=2, audio=QUESTION, tokens=20, frames=88)
ROWS = [
    *(TEXT, replace(TEXT, streams=16, requests=2), replace(media_rows.PICTURE, task="text", requests=4)),
    *(SPOKEN, replace(SPOKEN, streams=16)),
]
TOLERANCE = 0.01


def layers(folder: Path) -> None:
    with served(tiny_ming_flash.describe(folder, layers=LAYERS)) as target:
        measure(target, ROWS, RUNS)


def _answers(folder: Path, **settings: str) -> tuple[list[str], np.ndarray]:
    files: list[dict[str, Any]] = [
        {},
        {"image": photo(320, 240, Random(0))},
        {"audio": recording(5, 16_000, Random(0))},
    ]
    spoken: dict[str, Any] = {"seed": 1, "trim_silence": False, "talker": {"min_tokens": 52, "max_tokens": 52}}
    with served(folder, **SMALL_SERVER, dtype="float32", **settings) as target, Client(target.url) as client:
        streams = [client.chat("what is this", **file, modalities=["text"], max_tokens=16) for file in files]
        texts = [stream.result().text for stream in streams]
        return texts, client.speak("Well, the tide was out.", **spoken).result().audio.astype(float)


def checks(folder: Path) -> None:
    """The tiny checkpoint on the GPU against the CPU, in float32, since a router's near ties would fall otherwise."""
    wanted_texts, wanted = _answers(tiny_ming_flash.write(folder), device="cpu")
    texts, samples = _answers(folder)
    error = np.linalg.norm(samples - wanted) / np.linalg.norm(wanted)
    print(f"The relative error of {len(wanted)} samples is {error:.5f}; the same texts: {texts == wanted_texts}")
    if texts != wanted_texts or not error < TOLERANCE:
        raise SystemExit("the GPU and the CPU differ")
