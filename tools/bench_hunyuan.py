"""A few of HunyuanImage-3.0's 32 layers at their full width, and the whole VAE. The stages share one process."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from omnitriton import lines
from omnitriton.messages import Consumed, Denoising, Drawing, Failed, Files, Open, Rendering
from omnitriton.parameters import DrawParameters
from omnitriton.settings import Settings
from omnitriton.worker import Worker
from tools.serving import apart

LAYERS, STEPS, TOKENS = 4, 4, 48


def layers(folder: Path) -> None:
    apart(measure, folder)


def timed(worker: Worker, stage: str, opening: Open, gives: type) -> tuple[float, Any]:
    """Milliseconds until the stage has sent its result on, and that result."""
    from tools.local import LocalChain

    chain, started = LocalChain({stage: worker}), time.monotonic()
    stream, trace = chain.start(opening, stage)
    while not (sent := [body for *_, body in trace.sent if isinstance(body, gives | Failed)]):
        time.sleep(0 if chain.turn() else 0.001)
    seconds = time.monotonic() - started
    chain.send(stream, stage, Consumed())
    chain.settle()
    if isinstance(sent[0], Failed):
        raise SystemExit(sent[0].message)
    return 1000 * seconds, sent[0]


def for_one_more(run: Callable[[int], float], few: int, many: int) -> float:
    run(few)  # warms up
    return (run(many) - run(few)) / (many - few)


def measure(folder: Path, tiny: bool = False) -> None:
    import torch

    from omnitriton.families.arrays import to_array, to_tensor
    from tools import tiny_hunyuan

    def paint(steps: int) -> tuple[float, Rendering]:
        asked = replace(given, num_inference_steps=steps)
        return timed(dit, "dit", Denoising(asked, noise=to_array(noise), tokens=prompts), Rendering)

    def write(tokens: int) -> tuple[float, Denoising]:
        asked = replace(given, max_tokens=tokens, bot_task="think")
        return timed(ar, "ar", Drawing("image", "the old red barn " * 8, asked), Denoising)

    shape = tiny_hunyuan.config(tiny, LAYERS)
    side, model = shape["image_base_size"], str(tiny_hunyuan.describe(folder, shape, tiny_hunyuan.BASE))
    small = {"max_num_seqs": 1, "max_num_batched_tokens": 32, "max_model_len": 512}  # so that few kernels are compiled
    family = lines.family_of("ar", Settings("", image_model=model, load_format="dummy", **small))
    given = DrawParameters(width=side, height=side, num_inference_steps=STEPS, guidance_scale=5)
    noise = torch.randn(1, family.config.vae.latent_channels, *[side // family.config.vae.ffactor_spatial] * 2)
    prompts = [to_array(torch.arange(64)), to_array(torch.arange(64).flip(0))]

    dit = family.worker("dit")
    step = for_one_more(lambda steps: paint(steps)[0], 1, 1 + STEPS)
    print(f"dit, {LAYERS} layers: {step:.1f} ms a step of {side}x{side} with guidance", flush=True)
    vae, latents = family.worker("vae"), paint(1)[1]
    print(f"vae: {min(timed(vae, 'vae', latents, Files)[0] for _ in range(2)):.0f} ms to a PNG", flush=True)
    ar = family.worker("ar")
    token = for_one_more(lambda tokens: write(tokens)[0], 8, TOKENS)
    print(f"ar, {LAYERS} layers and the head: {token:.2f} ms a token", flush=True)
    handed = write(TOKENS)[1]
    on, off = (to_tensor(timed(dit, "dit", each, Rendering)[1].samples) for each in (handed, replace(handed, cache=[])))
    gap = (on - off).norm() / (off - to_tensor(handed.noise)).norm()
    print(f"hand-over on against off: {gap:.2%} of the latents' change in {STEPS} steps", flush=True)
    if torch.cuda.is_available():
        print(f"most memory in use: {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB", flush=True)
