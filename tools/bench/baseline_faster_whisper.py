"""Times faster-whisper on the CPU, in float32 and greedily. It runs in its own environment: see the Makefile.

python -m tools.bench.baseline_faster_whisper MODEL    reads JSON: for each load, its rounds, each a list of WAV files.
It prints JSON: for each load and each way of using faster-whisper, every round's seconds and text. The load that is
named "meeting" goes through the voice-activity filter, and also with faster-whisper's default beam search.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from faster_whisper import BatchedInferencePipeline, WhisperModel, decode_audio

RATE = 16_000
WINDOW = 30 * RATE
BATCH = 8
GREEDY = {"language": "en", "beam_size": 1, "temperature": 0, "condition_on_previous_text": False}

Way = Callable[[list[str]], str]  # from files to all their words


def sequential(model: WhisperModel, files: list[str]) -> str:
    return " ".join(_alone(model, file) for file in files)


def threaded(model: WhisperModel, files: list[str]) -> str:
    with ThreadPoolExecutor(len(files)) as pool:
        return " ".join(pool.map(partial(_alone, model), files))


def batched(model: WhisperModel, files: list[str]) -> str:
    """Clips are joined, and each is a window. One long file is cut by the pipeline's own voice detector."""
    clips = [decode_audio(file) for file in files]
    edges = pairwise(accumulate((len(clip) / RATE for clip in clips), initial=0))
    windows = [{"start": start, "end": end} for start, end in edges] if len(clips) > 1 else None
    pipeline = BatchedInferencePipeline(model)
    segments, _ = pipeline.transcribe(np.concatenate(clips), clip_timestamps=windows, batch_size=BATCH, **GREEDY)
    return " ".join(segment.text for segment in segments)


def filtered(model: Any, files: list[str], **options: Any) -> str:
    return " ".join(segment.text for file in files for segment in model.transcribe(file, vad_filter=True, **options)[0])


def _alone(model: WhisperModel, file: str) -> str:
    samples = decode_audio(file)
    segments, _ = model.transcribe(samples, without_timestamps=len(samples) <= WINDOW, **GREEDY)
    return " ".join(segment.text for segment in segments)


def _timed(way: Way, files: list[str]) -> tuple[float, str]:
    started = time.monotonic()
    text = way(files)
    return time.monotonic() - started, text


def main(folder: str, loads: dict[str, list[list[str]]]) -> dict[str, Any]:
    cores = len(os.sched_getaffinity(0))
    model = WhisperModel(folder, "cpu", compute_type="float32", cpu_threads=cores)
    workers = WhisperModel(folder, "cpu", compute_type="float32", cpu_threads=1, num_workers=cores)
    for_one = {"sequential": partial(sequential, model), "BatchedInferencePipeline": partial(batched, model)}
    for_several = for_one | {f"num_workers={cores}": partial(threaded, workers)}
    for_meeting = {
        "its defaults": partial(filtered, model),
        "greedy": partial(filtered, model, **GREEDY),
        "BatchedInferencePipeline, greedy": partial(filtered, BatchedInferencePipeline(model), **GREEDY),
    }
    for way in for_several.values():
        way(loads["warm-up"][0])
    results = {}
    for name, rounds in loads.items():
        if name != "warm-up":
            ways = for_meeting if name == "meeting" else for_one if len(rounds[0]) == 1 else for_several
            results[name] = {label: [_timed(way, files) for files in rounds] for label, way in ways.items()}
    return results


if __name__ == "__main__":
    json.dump(main(sys.argv[1], json.load(sys.stdin)), sys.stdout)
