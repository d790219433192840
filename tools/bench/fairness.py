"""How long light requests take beside one heavy client, against alone. It needs a cascade on this machine.

python -m tools.bench.fairness http://127.0.0.1:8080 [HEAVY ...]
"""

import multiprocessing
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.synchronize import Event

import httpx
from rich.console import Console
from rich.table import Table

from omnitriton.bench.recordings import recording
from tools.bench import heavy_clients

ROUNDS = 5
SETTLE = 2.0  # seconds for a heavy client to get going, or for the server to drop it


def speak(http: httpx.Client) -> httpx.Response:
    return http.post("/v1/audio/speech", json={"input": "Your table is ready.", "response_format": "pcm", "seed": 0})


def chat(http: httpx.Client) -> httpx.Response:
    messages = [{"role": "user", "content": f"Name a colour, number {random.randrange(100, 999)}."}]
    return http.post(heavy_clients.CHAT, json={"messages": messages, "max_tokens": 8, "ignore_eos": True})


def transcribe(http: httpx.Client) -> httpx.Response:
    file = recording(3, 16_000, random.Random())
    options = {"temperature": "0", "language": "en", "max_tokens": "8"}
    return http.post("/v1/audio/transcriptions", files={"file": ("short.wav", file)}, data=options)


LIGHT = (speak, chat, transcribe)


def medians(url: str) -> list[float]:
    """Each light request's whole time, in seconds."""
    seconds: list[list[float]] = [[] for _ in LIGHT]
    with httpx.Client(base_url=url, timeout=120) as http:
        for _ in range(ROUNDS):
            for request, times in zip(LIGHT, seconds, strict=True):
                began = time.monotonic()
                request(http).raise_for_status()
                times.append(time.monotonic() - began)
    return [statistics.median(times) for times in seconds]


def _run_heavy(heavy: Callable[..., None], url: str, started: Event) -> None:
    os.nice(10)  # its own work would be on another machine
    heavy(url, started.set)


@contextmanager
def beside(heavy: Callable[..., None], url: str) -> Iterator[None]:
    started = multiprocessing.Event()
    process = multiprocessing.Process(target=_run_heavy, args=(heavy, url, started), daemon=True)
    process.start()
    try:
        started.wait(60)
        time.sleep(SETTLE)
        yield
        if not process.is_alive():
            raise SystemExit(f"{heavy.__name__} ended early")
    finally:
        process.kill()
        time.sleep(SETTLE)


def main(url: str, *names: str) -> None:
    table = Table("Beside", *(request.__name__ for request in LIGHT))
    try:
        for heavy in [getattr(heavy_clients, name) for name in names] or heavy_clients.HEAVY:
            alone = medians(url)  # each time, since a shared machine's speed drifts
            with beside(heavy, url):
                loaded = medians(url)
            cells = [f"{now / then:.1f} x {then * 1000:.0f} ms" for now, then in zip(loaded, alone, strict=True)]
            table.add_row(heavy.__name__, *cells)
    finally:
        Console().print(table)


if __name__ == "__main__":
    main(*sys.argv[1:])
