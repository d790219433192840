"""What the benchmark cases share: a real server with random weights, its gateway, and a table for each load."""

import multiprocessing
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from rich.console import Console

from omnitriton.bench import load, summary
from omnitriton.bench.target import Target
from omnitriton.bench.workload import Workload
from omnitriton.launch import repository
from omnitriton.launch.server import Server, free_port, run_model

RUNS = 3  # of the rows whose median is published
# For a tiny checkpoint, with few graphs to capture.
SMALL_SERVER = {"load_format": "auto", "max_num_seqs": "4", "max_num_batched_tokens": "64", "max_cache_tokens": "4096"}


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Runs in a process of its own, which takes its GPU memory with it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def launched(*checkpoints: Path, **settings: str) -> AbstractContextManager[Server]:
    """With no system prompt, so that a chat's prompt has the length that its row says."""
    settings = {"spoken_system_prompt": "none", "load_format": "dummy"} | settings
    return run_model(repository.resolve([*map(str, checkpoints)], None, **settings), "127.0.0.1", free_port())


def ready(server: Server) -> Target:
    server.wait_until_ready()
    return Target(server.url)


@contextmanager
def served(*checkpoints: Path, **settings: str) -> Iterator[Target]:
    started = time.monotonic()
    with launched(*checkpoints, **settings) as server:
        target = ready(server)
        print(f"Ready in {time.monotonic() - started:.0f} s", flush=True)
        yield target


@contextmanager
def gateway(triton: Target) -> Iterator[Target]:
    port = free_port()
    command = [sys.executable, "-m", "omnitriton", "gateway", "--url", triton.url, "--port", str(port)]
    with subprocess.Popen(command) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.1)
            yield Target(f"http://127.0.0.1:{port}")
        finally:
            process.terminate()


def measure(target: Target, workloads: list[Workload], runs: int = 1) -> list[dict[str, Any]]:
    """Prints every run, and gives each figure's median."""
    each = [[summary.summarise(workload, load.run(target, workload)) for _ in range(runs)] for workload in workloads]
    Console(width=150).print(summary.table([row for rows in each for row in rows]))
    if errors := [error for rows in each for row in rows for error in row["errors"]]:
        raise SystemExit(errors[0])
    medians = [*map(_median_row, each)]
    if runs > 1:
        Console(width=150).print("Medians:", summary.table(medians))
    return medians


def _median_row(rows: list[dict[str, Any]]) -> dict[str, Any]:
    figures = [key for key, value in rows[0].items() if isinstance(value, float)]
    return rows[0] | {key: statistics.median(row[key] for row in rows) for key in figures}
