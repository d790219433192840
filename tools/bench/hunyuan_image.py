"""A few of HunyuanImage-3.0's 32 layers at their full width, and the whole VAE. The stages share one process."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from omnitriton.families import registry
from omnitriton.protocol.messages import Consumed, DiffusionRequest, DitRequest, Failed, Files, Open, VaeRequest
from omnitriton.protocol.parameters import DiffusionParameters
from omnitriton.protocol.settings import Settings
from omnitriton.stages.arrays import to_array, to_tensor
from omnitriton.stages.worker import Worker
from tools.bench.serving import apart
from tools.checkpoints import tiny_hunyuan
from tools.local_chain import LocalChain

LAYERS = 4
STEPS = 4
TOKENS = 48


def layers(folder: Path) -> None:
    apart(measure, folder)


def timed(worker: Worker, stage: str, opening: Open, gives: type) -> tuple[float, Any]:
    """Milliseconds until the stage has sent its result on, and that result."""

    chain = LocalChain({stage: worker})
    started = time.monotonic()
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

    def denoise(steps: int) -> tuple[float, VaeRequest]:
        asked = replace(given, num_inference_steps=steps)
        return timed(dit, "dit", DitRequest(asked, noise=to_array(noise), tokens=prompts), VaeRequest)

    def write(tokens: int) -> tuple[float, DitRequest]:
        asked = replace(given, max_tokens=tokens, bot_task="think")
        return timed(ar, "ar", DiffusionRequest("image", "the old red barn " * 8, asked), DitRequest)

    shape = tiny_hunyuan.config(tiny, LAYERS)
    side = shape["image_base_size"]
    model = str(tiny_hunyuan.describe(folder, shape, tiny_hunyuan.BASE))
    small = {"max_num_seqs": 1, "max_num_batched_tokens": 32, "max_model_len": 512}  # so that few kernels are compiled
    settings = Settings("", image_model=model, load_format="dummy", **small)
    family = registry.family_of("ar", settings)
    given = DiffusionParameters(width=side, height=side, num_inference_steps=STEPS, guidance_scale=5)
    noise = torch.randn(1, family.config.vae.latent_channels, *[side // family.config.vae.ffactor_spatial] * 2)
    prompts = [to_array(torch.arange(64)), to_array(torch.arange(64).flip(0))]

    dit = registry.build_worker("dit", settings)
    step = for_one_more(lambda steps: denoise(steps)[0], 1, 1 + STEPS)
    print(f"dit, {LAYERS} layers: {step:.1f} ms a step of {side}x{side} with guidance", flush=True)
    vae = registry.build_worker("vae", settings)
    latents = denoise(1)[1]
    print(f"vae: {min(timed(vae, 'vae', latents, Files)[0] for _ in range(2)):.0f} ms to a PNG", flush=True)
    ar = registry.build_worker("ar", settings)
    token = for_one_more(lambda tokens: write(tokens)[0], 8, TOKENS)
    print(f"ar, {LAYERS} layers and the head: {token:.2f} ms a token", flush=True)
    handed = write(TOKENS)[1]
    on, off = (
        to_tensor(timed(dit, "dit", each, VaeRequest)[1].samples) for each in (handed, replace(handed, cache=[]))
    )
    gap = (on - off).norm() / (off - to_tensor(handed.noise)).norm()
    print(f"hand-over on against off: {gap:.2%} of the latents' change in {STEPS} steps", flush=True)
    if torch.cuda.is_available():
        print(f"most memory in use: {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB", flush=True)
