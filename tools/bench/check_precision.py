"""On a GPU: whole models' logits and audio, fused and in plain bf16 PyTorch, against plain float32.

All three get the same weights and prompts, and the tokens that the fused run sampled, so each sees the same inputs.
"""

import gc
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from omnitriton.engine.codec_runner import Chunk, CodecRunner
from omnitriton.engine.engine import Engine
from omnitriton.engine.generation import Generation, pack_sampling
from omnitriton.families import registry
from omnitriton.loading.weights import RandomWeights
from omnitriton.ops.device import Device
from omnitriton.ops.fused import FusedOps
from omnitriton.ops.plain import PlainOps
from omnitriton.protocol.parameters import Sampling
from omnitriton.protocol.settings import Settings

# Streams and prompt lengths. The second is long enough for split attention.
PROMPTS = ((1, 30), (2, 800), (8, 30), (64, 16))
CHUNKS = ((1, 1), (8, 4), (32, 8))  # streams and frames
STEPS = 3


def _logits(engine: Engine, sampled: list[Tensor]) -> Iterator[Tensor]:
    """An empty `sampled` is filled with the samples. Otherwise they are taken from it."""
    model = engine.model
    draw = random.Random(0)
    seen = []
    sample = model.device.ops.sample
    replay = iter(sampled) if sampled else None
    sampler_rows = np.stack([pack_sampling(Sampling(temperature=1), 0, "")] * model.samplers)

    def watched(logits: Tensor, *others: Any) -> None:
        seen.append(logits.clone())
        if replay:
            others[3].copy_(next(replay))
        else:
            sample(logits, *others)
            sampled.append(others[3].clone())

    for streams, length in PROMPTS:
        rows = [tuple(draw.choices(range(len(model.table)), k=model.parts)) for _ in range(streams * length)]
        generations = [
            Generation(rows[at::streams], sampler_rows=sampler_rows.copy(), max_samples=STEPS) for at in range(streams)
        ]
        for generation in generations:
            engine.add(generation)
        with mock.patch.object(model.device.ops, "sample", watched):
            while engine.step() is not None:
                pass
        for generation in generations:
            engine.remove(generation)
        yield torch.cat(seen, 1)
        seen.clear()


def _audio(runner: CodecRunner) -> Iterator[Tensor]:
    codec = runner.codec
    draw = np.random.default_rng(0)
    for streams, frames in CHUNKS:
        codes = draw.integers(codec.codebook, size=(STEPS, streams, frames, codec.groups))
        calls = [[Chunk(slot, at * frames, own) for slot, own in enumerate(call)] for at, call in enumerate(codes)]
        yield torch.tensor(np.frombuffer(b"".join(b"".join(runner.run(call)) for call in calls), np.int16)).float()


def _outputs(checkpoint: Path, stage: str, device: Device, sampled: list[Tensor]) -> list[Tensor]:
    gc.collect()
    settings = Settings(
        str(checkpoint),
        load_format="dummy",
        spoken_system_prompt="none",
        max_cache_tokens=4096,
        max_num_batched_tokens=2048,
    )
    source = partial(RandomWeights._read, RandomWeights(replace(device, dtype=torch.bfloat16)))
    with (
        mock.patch.object(Device, "open", return_value=device),
        mock.patch.object(RandomWeights, "_read", lambda _, *wanted: source(*wanted).to(device.dtype)),
    ):
        worker = registry.build_worker(stage, settings)
    return list(_audio(worker.runner) if stage == "code2wav" else _logits(worker.engine, sampled))


def against_float32(checkpoint: Path, stages: tuple[str, ...], place: str = "cuda:0") -> None:
    torch.backends.cudnn.allow_tf32 = False
    ways = ((torch.bfloat16, FusedOps()), (torch.bfloat16, PlainOps()), (torch.float32, PlainOps()))
    worse = []
    for stage in stages:
        sampled: list[Tensor] = []
        *both, exact = (_outputs(checkpoint, stage, Device(torch.device(place), *way), sampled) for way in ways)
        fused, plain = ([float((a - b).norm() / b.norm()) for a, b in zip(own, exact, strict=True)] for own in both)
        each = ", ".join(f"{a:.4f} ({b:.4f})" for a, b in zip(fused, plain, strict=True))
        print(f"{stage}: fused {np.mean(fused):.4f}, plain bf16 {np.mean(plain):.4f}; by batch {each}", flush=True)
        worse += [stage] * (not np.mean(fused) <= np.mean(plain))
    if worse:
        raise SystemExit(f"the fused {worse[0]} is further from float32 than plain bf16 is")
