"""The video figures in docs/performance.md: the real server beside diffusers' own pipeline with the same weights."""

import io
import time
from collections.abc import Callable
from pathlib import Path

import av
import numpy as np

from omnitriton.client import Client
from tools.bench.images import Stock, Timing, prompt, write
from tools.bench.serving import RUNS, apart, served

CLIP = {"num_frames": 81, "width": 832, "height": 480, "num_inference_steps": 50, "guidance_scale": 5.0}
BRIEF = CLIP | {"num_frames": 9, "num_inference_steps": 4}  # whose frames are compared. It also warms diffusers up
FURTHEST = {"none": 0.1, "fp8": 0.2}  # from diffusers' frames on average, as a share of their spread


def stock(folder: Path) -> Timing:
    """Its time ends with the frames, and the server's with an MP4."""
    stock = Stock(folder, CLIP)
    brief = stock.pipeline(prompt(0), generator=stock.generator.manual_seed(0), **BRIEF).frames[0]
    stock.pipeline(prompt(1), **CLIP | {"num_inference_steps": 1}, output_type="latent")

    def film(number: int) -> list[float]:
        def note(*arguments: object) -> object:
            times.append(time.monotonic() - started)
            return arguments[-1]

        times: list[float] = []
        started = time.monotonic()
        stock.pipeline(prompt(number), callback_on_step_end=note, **CLIP)
        return [*times, time.monotonic() - started]

    return _median_run(film, (brief * 255).round())


def ours(folder: Path, precision: str) -> Timing:
    def film(number: int) -> list[float]:
        started = time.monotonic()
        return [time.monotonic() - started for _ in client.film(prompt(number), **CLIP)]

    with served(folder, dit_quantization=precision) as target, Client(target.url) as client:
        brief = client.film(prompt(0), seed=0, lossless=True, **BRIEF).result().video
        with av.open(io.BytesIO(brief)) as container:
            frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
        return _median_run(film, frames)


def _median_run(film: Callable[[int], list[float]], frames: np.ndarray) -> Timing:
    """`film` gives the time at each step's end, and then at its own."""
    runs = [film(number) for number in range(1, 1 + RUNS)]
    print("Runs of", ", ".join(f"{times[-1]:.2f} s" for times in runs), flush=True)
    times = sorted(runs, key=lambda times: times[-1])[RUNS // 2]
    return Timing(times[-1], times[0], times[-2], frames)


def wan(folder: Path) -> None:
    apart(write, folder, "wan22_ti2v")
    theirs = apart(stock, folder)
    spread = theirs.pixels.std()
    print(f"diffusers: {theirs.seconds:.2f} s; its last step ends at {theirs.last_step:.2f}", flush=True)
    too_far = []
    for precision, bound in FURTHEST.items():
        made = ours(folder, precision)
        gap = np.abs(made.pixels - theirs.pixels).mean()
        print(f"dit_quantization {precision}: {made.seconds:.2f} s ({theirs.seconds / made.seconds:.2f}x);")
        print(f"  its first and last steps end at {made.first_step:.2f} and {made.last_step:.2f};")
        print(f"  {gap:.2f} grey levels from diffusers' frames on average, whose spread is {spread:.1f}", flush=True)
        too_far += [precision] * int(gap > bound * spread)
    if too_far:
        raise SystemExit(f"with dit_quantization {too_far[0]}, the frames are too far from diffusers'")
