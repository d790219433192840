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
ROWS = ((1, 8), (16, 4), (64, 4))  # streams, and requests for each


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Runs in a process of its own, which takes its GPU memory with it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def served(checkpoint: Path) -> list[dict[str, Any]]:
    rows, started = [], time.monotonic()
    with run_model(
        repository.resolve({"model": str(checkpoint), "load_format": "dummy"}), "127.0.0.1", free_port()
    ) as server:
        server.wait_until_ready()
        print(f"Ready in {time.monotonic() - started:.0f} s", flush=True)
        for streams, requests in ROWS:
            workload = load.Workload("chat", streams, requests, TOKENS - TEMPLATE_TOKENS, TOKENS, FRAMES)
            rows.append(summary.summarise(workload, load.run(server.url, "", workload)))
            print(json.dumps(rows[-1]), flush=True)
        with Client(server.url) as client:
            print(json.dumps(client.status()["stages"]))
    Console(width=140).print(summary.table(rows))
    if any(row["failed"] for row in rows):
        raise SystemExit("some requests failed")
    return rows


def against_transformers(checkpoint: Path) -> None:
    """The server, then transformers: the card cannot hold both."""
    ours, theirs = served(checkpoint)[0], apart(baseline.qwen3_omni, TOKENS, FRAMES)
    print(f"transformers, one stream: {json.dumps(theirs)}")
    print(f"One stream is {theirs['seconds'] / ours['seconds']:.1f} times as fast as transformers.")


def checks(checkpoint: Path) -> None:
    apart(accuracy.graphed_equals_eager, checkpoint)
    apart(accuracy.kernels_against_float32, checkpoint)


CASES = {"qwen3-omni": against_transformers, "qwen3-omni-server": served, "qwen3-omni-checks": checks}


def main(names: list[str]) -> None:
    if unknown := set(names) - set(CASES):
        raise SystemExit(f"there is no case {unknown.pop()}; choose from {', '.join(CASES)}")
    if not torch.cuda.is_available():
        raise SystemExit("make bench needs a GPU with 80 GB; `omnitriton bench` measures any running server")
    print(f"{apart(torch.cuda.get_device_name)}, torch {torch.__version__}, random bf16 weights", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        presets.qwen3_omni().save_pretrained(folder)
        for name in names or ("qwen3-omni", "qwen3-omni-checks"):
            CASES[name](Path(folder))


if __name__ == "__main__":
    main(sys.argv[1:])
