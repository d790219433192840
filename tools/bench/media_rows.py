"""The loads with recordings, photos and clips in docs/performance.md, and how to measure them on a running server.

Client processes may import this module, so it imports nothing that is slow to load.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from omnitriton.bench import load, summary
from omnitriton.bench.target import Target
from omnitriton.bench.workload import QUESTION, Seconds, Size, Workload

TIMEOUT = 60  # seconds for a reply, unless the target has its own
OMNI_TEMPLATE_TOKENS = 8  # that the stand-in chat template adds to a prompt
CASCADE_TEMPLATE_TOKENS = 19  # there, the roles' names are spelt out
FIGURES = summary.COLUMNS | {
    "requests": ("Requests", "d"),
    "input_tokens": ("Tokens in", ".0f"),
    "output_tokens": ("Tokens out", ".0f"),
}

Figures = dict[str, Any]


class Row(NamedTuple):
    workload: Workload
    heavy: Workload | None = None  # what one more client sends again and again, for as long as the workload runs


REPLY = Workload("chat", tokens=40, frames=100)
SPOKEN = replace(REPLY, audio=QUESTION)
PICTURE = replace(REPLY, words=10, image=Size(1024, 768))
PHOTO = replace(REPLY, words=10, image=Size(4032, 3024))
PHOTO_HIGH = replace(PHOTO, detail="high")
TEN_MINUTES = replace(REPLY, audio=Seconds(600, 600))
LONG_PROMPT = replace(REPLY, words=24_000 - OMNI_TEMPLATE_TOKENS)
BYSTANDERS = replace(SPOKEN, streams=16, requests=3)
TRANSCRIPT = Workload("transcribe", tokens=20, audio=Seconds(5, 5))
CLONE = Workload("speech", words=20, frames=89, ref_audio=Seconds(4, 12))

OMNI = {
    "spoken-1": Row(replace(SPOKEN, requests=8)),
    "spoken-16": Row(replace(SPOKEN, streams=16)),
    "spoken-64": Row(replace(SPOKEN, streams=64)),
    "conversation": Row(replace(SPOKEN, requests=3, turns=20)),
    "picture-1": Row(replace(PICTURE, requests=5)),
    "picture-16": Row(replace(PICTURE, streams=16, requests=3)),
    "photo": Row(replace(PHOTO, requests=3)),
    "photo-high": Row(replace(PHOTO_HIGH, requests=2)),
    "ten-minutes": Row(replace(TEN_MINUTES, requests=3)),
    "thirty-minutes": Row(replace(REPLY, requests=1, audio=Seconds(1800, 1800))),
    "beside-long-prompt": Row(BYSTANDERS, LONG_PROMPT),
    "beside-photo": Row(BYSTANDERS, replace(PHOTO, requests=6)),
    "beside-photo-high": Row(BYSTANDERS, PHOTO_HIGH),
    "beside-ten-minutes": Row(BYSTANDERS, TEN_MINUTES),
}
CASCADE = {
    "transcribe-1": Row(replace(TRANSCRIPT, requests=16)),
    "transcribe-64": Row(replace(TRANSCRIPT, streams=64, requests=10)),
    "transcribe-hour": Row(replace(TRANSCRIPT, requests=1, tokens=100, audio=Seconds(3600, 3600))),
    "spoken-1": Row(replace(SPOKEN, requests=8)),
    "spoken-16": Row(replace(SPOKEN, streams=16)),
    "spoken-64": Row(replace(SPOKEN, streams=64)),
    "typed-64": Row(Workload("text", streams=64, words=100 - CASCADE_TEMPLATE_TOKENS, tokens=128)),
}
CLONING = {
    "clone-1": Row(replace(CLONE, requests=16)),
    "clone-16": Row(replace(CLONE, streams=16, requests=8)),
}


def measure(target: Target, rows: Mapping[str, Row], names: Sequence[str] = ()) -> dict[str, Figures]:
    """Prints each named row, or every row, as soon as it is measured. One that fails has `errors`, and stops none."""
    if unknown := set(names) - set(rows):
        raise ValueError(f"there is no row {unknown.pop()}; choose from {', '.join(rows)}")
    target = target._replace(timeout=target.timeout or TIMEOUT)
    results = {}
    for name in names or rows:
        started = time.monotonic()
        try:
            figures = _measure_row(target, rows[name])
        except Exception as error:  # such as a server that has stopped, or a client process that was killed
            figures = {"errors": {repr(error): 1}}
        print(f"{name} (took {time.monotonic() - started:.1f} s): {_describe(figures)}", flush=True)
        if "heavy" in figures:
            print(f"  the heavy client: {_describe(figures['heavy'])}", flush=True)
        for message, count in figures["errors"].items():
            print(f"  FAILED, {count} times: {message}", flush=True)
        results[name] = figures
    return results


def _measure_row(target: Target, row: Row) -> Figures:
    if not row.heavy:
        return summary.summarise(row.workload, load.run(target, row.workload))
    measurements, heavy_measurements = load.run_beside(target, row.workload, row.heavy)
    figures = summary.summarise(row.workload, measurements)
    figures["heavy"] = summary.summarise(row.heavy, heavy_measurements)
    figures["errors"] |= {f"the heavy client: {error}": count for error, count in figures["heavy"]["errors"].items()}
    return figures


def _describe(figures: Figures) -> str:
    known = {key: column for key, column in FIGURES.items() if figures.get(key) is not None}
    return "; ".join(f"{heading} {figures[key]:{style}}" for key, (heading, style) in known.items())
