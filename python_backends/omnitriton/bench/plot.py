"""A benchmark's rows as a picture: throughput and the first response, against the load."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from omnitriton.bench.summary import COLUMNS

PANELS = {  # for each task: the keys on the left, and those on the right
    "text": (["tokens_per_second"], ["first_text_ms"]),
    "speech": (["audio_seconds_per_second"], ["first_audio_ms", "first_audio_p95_ms"]),
    "chat": (["audio_seconds_per_second"], ["first_text_ms", "first_audio_ms", "first_audio_p95_ms"]),
    "transcribe": (["requests_per_second"], ["latency_ms"]),
}


def save(rows: list[dict[str, Any]], path: Path) -> None:
    """The file's ending picks its format."""
    load = "rate" if rows[0]["rate"] else "streams"
    figure = Figure((9, 3.4), layout="constrained")
    loads = [row[load] for row in rows]
    for axes, keys in zip(figure.subplots(1, 2), PANELS[rows[0]["task"]], strict=True):
        for key in keys:
            axes.plot(loads, [row[key] for row in rows], marker="o", label=COLUMNS[key][0])
        axes.set(xscale="log", xlabel=COLUMNS[load][0], ylim=(0, None))
        axes.minorticks_off()
        axes.set_xticks(loads, [f"{each:g}" for each in loads])
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=120)
