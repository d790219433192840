"""The video figures in docs/performance.md: the real server beside diffusers' own pipeline with the same weights."""

import io
import time
from pathlib import Path

import av
import numpy as np

from omnitriton.client import Client
from tools.bench.images import Stock, Timing, prompt, write
from tools.bench.serving import apart, served

CLIP = {"num_frames": 81, "width": 832, "height": 480, "num_inference_steps": 50, "guidance_scale": 5.0}
FURTHEST = {"none": 0.25, "fp8": 0.4}  # from diffusers' frames on average, as a share of their spread


def stock(folder: Path) -> Timing:
    """After a short run of the same shapes. Its time ends with the frames, and the server's with an MP4."""
    stock = Stock(folder, CLIP)
    stock.pipeline(prompt(0), **CLIP | {"num_inference_steps": 2}, output_type="latent")
    times = []

    def note(*arguments: object) -> object:
        times.append(time.monotonic() - started)
        return arguments[-1]

    started = time.monotonic()
    made = stock.pipeline(prompt(0), generator=stock.generator.manual_seed(0), callback_on_step_end=note, **CLIP)
    return Timing(time.monotonic() - started, times[0], times[-1], (made.frames[0] * 255).round().astype(np.uint8))


def ours(folder: Path, precision: str) -> Timing:
    with served(folder, dit_quantization=precision) as target, Client(target.url) as client:
        started = time.monotonic()
        times = []
        for chunk in client.film(prompt(0), seed=0, **CLIP):
            times.append(time.monotonic() - started)
            video = chunk.video
    with av.open(io.BytesIO(video)) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    return Timing(times[-1], times[0], times[-2], frames)


def wan(folder: Path) -> None:
    apart(write, folder, "wan22_ti2v")
    theirs = apart(stock, folder)
    print(f"diffusers: {theirs.seconds:.2f} s; its last step ends at {theirs.last_step:.2f}", flush=True)
    for precision, bound in FURTHEST.items():
        made = ours(folder, precision)
        gap = np.abs(_blurred(made.pixels) - _blurred(theirs.pixels)).mean()
        spread = _blurred(theirs.pixels).std()
        print(f"dit_quantization {precision}: {made.seconds:.2f} s ({theirs.seconds / made.seconds:.2f}x);")
        print(f"  its first and last steps end at {made.first_step:.2f} and {made.last_step:.2f};")
        print(f"  {gap:.2f} grey levels from diffusers' frames on average, whose spread is {spread:.1f}", flush=True)
        if gap > bound * spread:
            raise SystemExit(f"that is further than {bound:.0%} of the spread")


def _blurred(frames: np.ndarray) -> np.ndarray:
    """Over 2 by 2 pixels, which an MP4 gives one colour."""
    count, height, width, _ = frames.shape
    return frames.reshape(count, height // 2, 2, width // 2, 2, 3).mean((2, 4), np.float32)
