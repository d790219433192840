"""Timings to the figures that `omnitriton bench` reports."""

from collections import Counter
from typing import Any

import numpy as np
from rich.table import Table

from omnitriton.bench.workload import Workload
from omnitriton.timing import Timing

COLUMNS = {  # key: heading, format
    "streams": ("Streams", "d"),
    "rate": ("Requests/s", "g"),
    "failed": ("Failed", "d"),
    "tokens_per_second": ("Tokens/s", ".1f"),
    "audio_seconds_per_second": ("Audio s/s", ".1f"),
    "rtf": ("RTF", ".3f"),
    "first_text_ms": ("First text ms", ".1f"),
    "first_audio_ms": ("First audio ms", ".1f"),
    "first_audio_p95_ms": ("p95 ms", ".1f"),
    "half_second_ms": ("0.5 s held ms", ".1f"),
    "gapless": ("No gap", ".1%"),
}


def summarise(workload: Workload, timings: list[Timing]) -> dict[str, Any]:
    """Times are medians. Rates are over the whole run, ramp and drain included."""
    good = [timing for timing in timings if not timing.error]
    heard = [timing for timing in good if timing.audio]
    wall = max(timing.start + timing.seconds for timing in timings) - min(timing.start for timing in timings)
    return {
        "task": workload.task,
        "streams": None if workload.rate else workload.streams,
        "rate": workload.rate,
        "requests": len(timings),
        "failed": len(timings) - len(good),
        "errors": dict(Counter(timing.error for timing in timings if timing.error)),
        "input_tokens": _percentile([timing.tokens[0] for timing in good]),
        "output_tokens": _percentile([timing.tokens[1] for timing in good]),
        "seconds": _percentile([timing.seconds for timing in good]),
        "tokens_per_second": tokens / wall if (tokens := sum(timing.tokens[1] for timing in good)) else None,
        "audio_seconds_per_second": sum(timing.audio for timing in heard) / wall if heard else None,
        "rtf": _percentile([timing.seconds / timing.audio for timing in heard]),
        "first_text_ms": _percentile([timing.first_text for timing in good], scale=1e3),
        "first_audio_ms": _percentile([timing.first_audio for timing in good], scale=1e3),
        "first_audio_p95_ms": _percentile([timing.first_audio for timing in good], 95, 1e3),
        "half_second_ms": _percentile([timing.half_second for timing in good], scale=1e3),
        "gapless": sum(not timing.gap for timing in heard) / len(heard) if heard else None,
    }


def table(rows: list[dict[str, Any]]) -> Table:
    keys = [key for key in COLUMNS if any(row[key] is not None for row in rows)]
    result = Table(box=None)
    for key in keys:
        result.add_column(COLUMNS[key][0], justify="right")
    for row in rows:
        result.add_row(*("" if row[key] is None else format(row[key], COLUMNS[key][1]) for key in keys))
    return result


def _percentile(values: list[float | None], rank: int = 50, scale: float = 1) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.percentile(known, rank)) * scale if known else None
