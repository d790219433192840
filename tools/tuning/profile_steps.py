"""Times one stage's steps alone on the GPU, and lists where the time goes.

python -m tools.tuning.profile_steps omni|tts thinker|talker|code2wav
"""

import itertools
import random
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from omnitriton.engine.codec_runner import Chunk, CodecRunner
from omnitriton.engine.engine import Engine
from omnitriton.engine.generation import Generation, pack_sampling
from omnitriton.families import registry
from omnitriton.protocol.parameters import Sampling
from omnitriton.protocol.settings import Settings
from tools.checkpoints import presets

REPEATS = 10


def measure(label: str, step: Callable[[], object]) -> None:
    """Kernels overlap, so each is charged only for the time by which it outlasts the one before."""
    step()
    started = time.perf_counter()
    for _ in range(REPEATS):
        step()
    wall = (time.perf_counter() - started) / REPEATS
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
    events = [event for event in profile.events() if event.device_type.name == "CUDA"]
    spent: dict[str, list[float]] = {}
    events.sort(key=lambda event: event.time_range.end)
    clock = events[1].time_range.start  # the first is the copy, and the profiler slows the launch after it
    for event in events[1:]:
        spent.setdefault(event.name[:14], []).append(event.time_range.end - clock)
        clock = event.time_range.end
    largest = sorted(spent.items(), key=lambda item: -sum(item[1]))[:7]
    kernels = ", ".join(f"{name} {len(times)}x{np.mean(times):.1f}" for name, times in largest)
    print(
        f"{label}: {wall * 1e3:.2f} ms, {sum(map(sum, spent.values())) / 1e3:.2f} on the GPU; in us: {kernels}",
        flush=True,
    )


def profile_engine(stage: str, engine: Engine, batches: tuple[int, ...]) -> None:
    model = engine.model
    sampler_rows = np.stack([pack_sampling(Sampling(temperature=0.9, top_k=50, top_p=0.8), 0, "")] * model.samplers)

    row = itertools.cycle(
        [tuple(random.choices(range(len(model.table)), k=model.parts)) for _ in range(49_999)]
    ).__next__

    def prompt(length: int, samples: int) -> Generation:
        engine.add(
            generation := Generation(
                [row() for _ in range(length)], sampler_rows=sampler_rows.copy(), max_samples=samples
            )
        )
        return generation

    def drain() -> None:
        while engine.step() is not None:
            pass

    def prefill(length: int) -> None:
        generation = prompt(length, 1)
        drain()
        engine.remove(generation)

    def decode(generations: list[Generation]) -> None:
        """One step by itself, so the host's share shows. In a server that overlaps the step before."""
        for generation in generations:
            generation.max_samples += 1
        drain()

    for length in (30, 100, 1000):
        measure(f"{stage} prefill {length}", partial(prefill, length))
    running: list[Generation] = []
    for streams in batches:
        running += [prompt(100, 1) for _ in range(streams - len(running))]
        drain()
        measure(f"{stage} decode {streams}", partial(decode, running))


def profile_codec(runner: CodecRunner) -> None:
    for streams, frames in ((1, 1), (1, 8), (8, 4), (64, 1), (32, 8)):
        chunks = [Chunk(slot, 100, np.random.randint(2048, size=(frames, 16))) for slot in range(streams)]
        measure(f"codec {streams} x {frames}", partial(runner.run, chunks))


def profile(family: str, stage: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        {"omni": presets.write_omni, "tts": presets.write_tts}[family](Path(folder))
        worker = registry.build_worker(stage, Settings(folder, load_format="dummy"))
    if stage == "code2wav":
        profile_codec(worker.runner)
    else:
        profile_engine(stage, worker.engine, (1, 16, 64) if family == "omni" else (1, 8, 32, 64, 256))


if __name__ == "__main__":
    profile(*sys.argv[1:])
