"""`make bench`: the GPU figures in docs/performance.md, from random weights at the published shapes and no network.

python -m tools.bench [CASE ...]
"""

import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from omnitriton.bench import load, summary
from omnitriton.client import Client
from omnitriton.launch import repository
from omnitriton.launch.server import free_port, run_model
from tools import accuracy, baseline, presets

TOKENS, FRAMES = 100, 250
TEMPLATE_TOKENS = 8  # that the chat template adds to a prompt
CHATS = [load.Workload("chat", n, max(4, 8 // n), TOKENS - TEMPLATE_TOKENS, TOKENS, FRAMES) for n in (1, 16, 64)]
SENTENCES = [load.Workload("speech", n, max(4, 16 // n), words=20, frames=89) for n in (1, 8, 64, 256)]


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Runs in a process of its own, which takes its GPU memory with it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def served(checkpoint: Path, workloads: list[load.Workload]) -> list[dict[str, Any]]:
    rows, started = [], time.monotonic()
    with run_model(repository.resolve([str(checkpoint)], load_format="dummy"), "127.0.0.1", free_port()) as server:
        server.wait_until_ready()
        print(f"Ready in {time.monotonic() - started:.0f} s", flush=True)
        for workload in workloads:
            rows.append(summary.summarise(workload, load.run(server.url, "", workload)))
        with Client(server.url) as client:
            talker = client.status()["stages"]["talker"]
    Console(width=140).print(summary.table(rows))
    print(f"Median tokens in and out: {rows[0]['input_tokens']:g} and {rows[0]['output_tokens']:g}.", end=" ")
    print(f"{talker['graphed_steps']} of the talker's {talker['steps']} steps ran from CUDA graphs.", flush=True)
    if errors := [error for row in rows for error in row["errors"]]:
        raise SystemExit(errors[0])
    return rows


def omni(folder: Path) -> None:
    """The server, then transformers: the card cannot hold both."""
    ours, theirs = served(presets.write_omni(folder), CHATS)[0], apart(baseline.qwen3_omni, TOKENS, FRAMES)
    print(f"transformers, one stream: {json.dumps(theirs)}")
    print(
        f"One stream takes {ours['seconds']:.2f} s: {theirs['seconds'] / ours['seconds']:.0f} times as fast.",
        flush=True,
    )


def checks(folder: Path) -> None:
    apart(accuracy.graphed_equals_eager, presets.write_omni(folder), (1, 4, 8, 16, 32, 64))
    apart(accuracy.kernels_against_float32, folder)


def tts(folder: Path) -> None:
    served(presets.write_tts(folder), SENTENCES)
    apart(accuracy.graphed_equals_eager, folder, (1, 8, 16, 32, 64, 128, 256))


CASES: dict[str, Callable[[Path], Any]] = {
    "qwen3-omni": omni,
    "qwen3-omni-checks": checks,
    "qwen3-tts": tts,
}


def main(names: list[str]) -> None:
    if unknown := set(names) - set(CASES):
        raise SystemExit(f"there is no case {unknown.pop()}; choose from {', '.join(CASES)}")
    if not torch.cuda.is_available():
        raise SystemExit("make bench needs a GPU with 80 GB; `omnitriton bench` measures any running server")
    print(f"{apart(torch.cuda.get_device_name)}, torch {torch.__version__}, random bf16 weights", flush=True)
    for name in names or CASES:
        print(f"\n{name}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            CASES[name](Path(folder))


if __name__ == "__main__":
    main(sys.argv[1:])
