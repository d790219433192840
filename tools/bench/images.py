"""The image figures in docs/performance.md: the real server beside diffusers' own pipeline with the same weights."""

import io
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel

from omnitriton.client import Client
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.models import open_device
from omnitriton.protocol.settings import Settings
from omnitriton.stages.diffusion.components import Components
from tools.bench.serving import apart, served
from tools.checkpoints import diffusion_presets

CLIENTS = 8
LARGE = 1024
SMALL = 512
QWEN = {"num_inference_steps": 50, "true_cfg_scale": 4.0, "negative_prompt": " "}
GLM = {"num_inference_steps": 50, "guidance_scale": 1.5}


class Timing(NamedTuple):
    seconds: float
    first_step: float  # seconds until it had ended
    last_step: float
    pixels: np.ndarray


def prompt(number: int) -> str:
    """No two are the same, and all have one length."""
    return f'a sign says "open {number % 10}{number // 10}" over' + " the old red barn" * 8


def write(folder: Path, model: str) -> None:

    diffusion_presets.write_configs(folder, getattr(diffusion_presets, model))


def draw(url: str, number: int, side: int, options: dict[str, Any]) -> Timing:
    with Client(url) as client:
        started = time.monotonic()
        times = []
        for chunk in client.draw(prompt(number), seed=number, width=side, height=side, **options):
            times.append(time.monotonic() - started)
            pngs = chunk.images
    return Timing(times[-1], times[0], times[-2], np.asarray(Image.open(io.BytesIO(pngs[0]))))


def ours(folder: Path, options: dict[str, Any], small: bool, **settings: str) -> tuple[Timing, float]:
    """One large picture, and small pictures a minute."""
    with served(folder, **settings) as target, ThreadPoolExecutor(CLIENTS) as pool:
        large = draw(target.url, 0, LARGE, options)
        started = time.monotonic()
        made = list(pool.map(lambda number: draw(target.url, number, SMALL, options), range(1, 1 + CLIENTS * small)))
        return large, 60 * len(made) / (time.monotonic() - started)


class Stock:
    def __init__(self, folder: Path, options: dict[str, Any]) -> None:

        settings = Settings(image_model=str(folder), load_format="dummy")
        components = Components(Checkpoint(str(folder), dummy=True), settings, open_device(settings))
        torch.backends.cuda.enable_cudnn_sdp(True)  # as it is by default
        self._options = options
        self.generator = torch.Generator()
        self.pipeline = components.pipeline(**{name: components.load(name) for name in components.classes}).to(
            components.device.place
        )
        self.pipeline.set_progress_bar_config(disable=True)

    def draw(self, numbers: range, side: int, **more: Any) -> Timing:
        """After a short run of the same shapes."""
        options = self._options | more | {"prompt": [*map(prompt, numbers)], "width": side, "height": side}
        if "negative_prompt" in options:
            options["negative_prompt"] = [options["negative_prompt"]] * len(numbers)
        self.pipeline(**options | {"num_inference_steps": 2})
        started = time.monotonic()
        picture = self.pipeline(generator=self.generator.manual_seed(numbers[0]), **options).images[0]
        return Timing(time.monotonic() - started, 0, 0, np.asarray(picture))


def stock_qwen(folder: Path) -> tuple[Timing, float, float]:
    """One large picture, and small pictures a minute: one at a time, and all in one batch."""
    stock = Stock(folder, QWEN)
    large = stock.draw(range(1), LARGE)
    alone = stock.draw(range(1), SMALL)
    batch = stock.draw(range(CLIENTS), SMALL)
    return large, 60 / alone.seconds, 60 * CLIENTS / batch.seconds


def stock_glm(folder: Path) -> tuple[float, float]:
    """Seconds for the tokens, and for the rest."""

    stock = Stock(folder, GLM)
    writer = stock.pipeline.vision_language_encoder
    codes = writer.config.vq_config.num_embeddings
    writer.generation_config.suppress_tokens = [*range(codes, writer.config.text_config.vision_vocab_size)]
    # Its best attention for decoding: cuDNN's, which is the default, would plan again for every new length.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]), torch.no_grad():
        for length in (64, 1):
            writer.model.language_model(torch.zeros(1, length, dtype=torch.long, device=writer.device))
        started = time.monotonic()
        tokens = stock.pipeline.generate_prior_tokens(prompt(0), LARGE, LARGE)[0].cpu().to(writer.device)
    return time.monotonic() - started, stock.draw(range(1), LARGE, prior_token_ids=tokens).seconds


def qwen_image(folder: Path) -> None:
    apart(write, folder, "qwen_image")
    theirs, alone, batched = apart(stock_qwen, folder)
    print(f"diffusers: {theirs.seconds:.2f} s at 1024; at 512, {alone:.1f} a minute, or {batched:.1f} in a batch")
    for precision in ("none", "fp8"):
        large, rate = ours(folder, QWEN, small=True, dit_quantization=precision)
        gap = np.abs(large.pixels.astype(float) - theirs.pixels).mean()
        print(f"dit_quantization {precision}: {large.seconds:.2f} s at 1024 ({theirs.seconds / large.seconds:.2f}x),")
        print(f"  of which {large.last_step - large.first_step:.2f} s between the first step's end and the last's;")
        print(f"  {gap:.2f} grey levels from diffusers' picture on average, whose spread is {theirs.pixels.std():.0f};")
        print(f"  at 512, {rate:.1f} a minute ({rate / alone:.2f}x, or {rate / batched:.2f}x the batch)", flush=True)


def glm_image(folder: Path) -> None:
    apart(write, folder, "glm_image")
    large, _ = ours(folder, GLM, small=False)
    print(
        f"Served: {large.seconds:.2f} s; its first and last steps end at {large.first_step:.2f}, {large.last_step:.2f}"
    )
    tokens, rest = apart(stock_glm, folder)
    print(f"transformers: {tokens:.2f} s for the tokens ({tokens / large.first_step:.2f}x)")
    print(f"diffusers: {tokens + rest:.2f} s for the picture ({(tokens + rest) / large.seconds:.2f}x)", flush=True)
