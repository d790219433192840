"""Timings to the figures that `omnitriton bench` reports."""

from collections import Counter
from typing import Any

import numpy as np
from rich.table import Table

from omnitriton.bench.load import Measurement
from omnitriton.bench.workload import Workload

COLUMNS = {  # key: heading, format
    "streams": ("Streams", "d"),
    "rate": ("Requests/s", "g"),
    "failed": ("Failed", "d"),
    "requests_per_second": ("Served/s", ".1f"),
    "latency_ms": ("Latency ms", ".1f"),
    "times_real_time": ("Times real time", ".1f"),
    "tokens_per_second": ("Tokens/s", ".1f"),
    "audio_seconds_per_second": ("Audio s/s", ".1f"),
    "rtf": ("RTF", ".3f"),
    "first_text_ms": ("First text ms", ".1f"),
    "first_audio_ms": ("First audio ms", ".1f"),
    "first_audio_p95_ms": ("p95 ms", ".1f"),
    "first_turn_ms": ("First turn ms", ".1f"),
    "last_turn_ms": ("Last turn ms", ".1f"),
    "half_second_ms": ("0.5 s held ms", ".1f"),
    "gapless": ("No gap", ".1%"),
}


def summarise(workload: Workload, timings: list[Measurement]) -> dict[str, Any]:
    """Times are medians. Rates are over the whole run, ramp and drain included."""
    good = [timing for timing in timings if not timing.error]
    spoken = [timing for timing in good if timing.audio]
    wall = max(timing.start + timing.seconds for timing in timings) - min(timing.start for timing in timings)
    transcribed = good if workload.task == "transcribe" else []
    tokens = sum(timing.tokens[1] for timing in good)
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
        "tokens_per_second": tokens / wall if tokens else None,
        "audio_seconds_per_second": sum(timing.audio for timing in spoken) / wall if spoken else None,
        "rtf": _percentile([timing.seconds / timing.audio for timing in spoken]),
        "first_text_ms": _percentile([timing.first_text for timing in good], scale=1e3),
        "first_audio_ms": _percentile([timing.first_audio for timing in good], scale=1e3),
        "first_audio_p95_ms": _percentile([timing.first_audio for timing in good], 95, 1e3),
        "half_second_ms": _percentile([timing.half_second for timing in good], scale=1e3),
        "gapless": sum(not timing.gap for timing in spoken) / len(spoken) if spoken else None,
        "requests_per_second": len(transcribed) / wall if transcribed else None,
        "latency_ms": _percentile([timing.seconds for timing in transcribed], scale=1e3),
        "times_real_time": sum(timing.audio_sent for timing in transcribed) / wall if transcribed else None,
        "first_turn_ms": _turn_ms(workload, good, 1),
        "last_turn_ms": _turn_ms(workload, good, workload.turns),
    }


def table(rows: list[dict[str, Any]]) -> Table:
    keys = [key for key in COLUMNS if any(row[key] is not None for row in rows)]
    result = Table(box=None)
    for key in keys:
        result.add_column(COLUMNS[key][0], justify="right")
    for row in rows:
        result.add_row(*("" if row[key] is None else format(row[key], COLUMNS[key][1]) for key in keys))
    return result


def _turn_ms(workload: Workload, timings: list[Measurement], turn: int) -> float | None:
    """First audio in one turn of the conversations, or first text if their replies are not spoken."""
    if workload.turns == 1:
        return None
    chosen = [timing for timing in timings if timing.turn == turn]
    waits = [timing.first_text if workload.task == "text" else timing.first_audio for timing in chosen]
    return _percentile(waits, scale=1e3)


def _percentile(values: list[float | None], rank: int = 50, scale: float = 1) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.percentile(known, rank)) * scale if known else None
