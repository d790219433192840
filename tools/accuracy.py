"""Numerical checks that need a GPU: graphs against eager launches, and the fused kernels against float32."""

import copy
import dataclasses
import gc
import random
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from omnitriton import families
from omnitriton.engine.codec import Chunk
from omnitriton.families.loading import read_config
from omnitriton.kernels.operands import Experts, Frame, Layout
from omnitriton.layers.device import Device
from omnitriton.layers.fused import FusedOps
from omnitriton.layers.plain import PlainOps
from omnitriton.messages import Prompt, Speech
from omnitriton.parameters import Parameters, Sampling
from omnitriton.settings import Settings
from omnitriton.topology import STAGES
from tools.local import LocalChain

REPORTED = (1, 16, 64)  # the batches whose experts are counted
USER_TURN, ASSISTANT_TURN = [151644, 872], [151644, 77091, 198]
PLAIN = PlainOps()


def _chain(checkpoint: Path, **settings: Any) -> LocalChain:
    gc.collect()
    torch.cuda.empty_cache()
    family = families.load(Settings(str(checkpoint), load_format="dummy", max_cache_tokens=20_000, **settings))
    return LocalChain(
        {stage: family.worker(stage) for stage in STAGES[1 if "chat" in family.capabilities.fronts else 2 :]}
    )


def _speak(chain: LocalChain, streams: int, length: int) -> list[tuple[list[int], list[list[int]], bytes]]:
    """Each stream's tokens, codes and samples. The codec gets fixed chunks, since live ones depend on the clock."""
    draw, frames, traces = random.Random(streams), Sampling(min_tokens=length, max_tokens=length), []
    for seed in range(streams):
        if "thinker" in chain.workers:
            tokens = [*USER_TURN, *(draw.randrange(1000, 150_000) for _ in range(95)), *ASSISTANT_TURN]
            parameters = Parameters(max_tokens=length, ignore_eos=True, temperature=0.7, seed=seed, talker=frames)
            traces.append(chain.start(Prompt(tokens, "text_input", parameters, voice="ethan"), "thinker")[1])
        else:
            traces.append(chain.start(Speech(f"Number {draw.random()}", Parameters(seed=seed, talker=frames)))[1])
    chain.settle()
    codes, runner, audio = np.array([trace.codes for trace in traces]), chain.workers["code2wav"].runner, []
    for at in range(0, length, step := min(4, runner.most_frames // streams)):
        audio.append(runner.run([Chunk(slot, at, own[at : at + step]) for slot, own in enumerate(codes)]))
    return [(trace.tokens, trace.codes, b"".join(own)) for trace, *own in zip(traces, *audio, strict=True)]


def graphed_equals_eager(checkpoint: Path, batches: tuple[int, ...]) -> None:
    """At full depth. The eager run also counts the distinct experts that a decoding step hits in each layer."""
    chain = _chain(checkpoint)
    graphed = [_speak(chain, streams, 24) for streams in batches]
    del chain
    chain, hits, fused = _chain(checkpoint, enforce_eager=True), defaultdict(list), FusedOps.experts

    def counting(ops: FusedOps, x: torch.Tensor, layer: Experts, slots: torch.Tensor) -> torch.Tensor:
        if len(x) in REPORTED and bool((slots >= 0).all()):
            chosen = PLAIN.route(x, layer)[0][:, : layer.top_k]
            hits[layer.top_k, len(layer.up) - layer.shared, len(x)].append(len(chosen.unique()))
        return fused(ops, x, layer, slots)

    with mock.patch.object(FusedOps, "experts", counting):
        eager = [_speak(chain, streams, 24) for streams in batches]
    for (top, total, streams), counts in sorted(hits.items()):
        chance = total * (1 - (1 - top / total) ** streams)
        print(f"top {top} of {total}, {streams} streams: {np.mean(counts):.1f} experts; by chance {chance:.1f}")
    for ours, theirs in zip(graphed, eager, strict=True):
        same, loudness = (
            sum(a == b for a, b in zip(ours, theirs, strict=True)),
            np.frombuffer(ours[0][2], np.int16).std(),
        )
        print(
            f"graphed = eager in tokens, codes and samples: {same} of {len(ours)} streams (RMS {loudness:.0f})",
            flush=True,
        )
    if graphed != eager:
        raise SystemExit("graphed and eager outputs differ")


def _copied(value: Any, widen: bool) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if widen and value.dtype == torch.bfloat16 else value.clone()
    if dataclasses.is_dataclass(value) and not isinstance(value, Layout):
        return type(value)(*(_copied(getattr(value, field.name), widen) for field in dataclasses.fields(value)))
    return value


def _live_rows(name: str, arguments: tuple[Any, ...]) -> Any:
    if name == "conv":
        ends = arguments[2][:, Frame.LAST].nonzero()
        return slice((int(ends.max()) + 1 if len(ends) else 0) * len(arguments[0]) // len(arguments[2]))
    if name == "linear":
        return arguments[0].abs().amax(1) < 1e4  # padding may hold anything
    return (arguments[4].slots if name == "attention" else arguments[2]) >= 0


def kernels_against_float32(checkpoint: Path) -> None:
    """Every call of a two-layer model at the published widths is repeated in plain bf16 and in plain float32."""
    errors, ops = defaultdict(list), FusedOps()

    def compared(name: str) -> Any:
        def call(*arguments: Any) -> torch.Tensor:
            live = _live_rows(name, arguments)
            plain, exact = (
                getattr(PLAIN, name)(*(_copied(a, widen) for a in arguments))[live] for widen in (False, True)
            )
            ours = getattr(FusedOps, name)(ops, *arguments)
            if exact.numel() and exact.isfinite().all() and (size := exact.norm()):
                errors[name].append(
                    [float((y[live if y is ours else slice(None)] - exact).norm() / size) for y in (ours, plain)]
                )
            return ours

        return call

    config = copy.deepcopy(read_config(families.Checkpoint(str(checkpoint))))
    for part in (config.thinker_config.text_config, config.talker_config.text_config, config.code2wav_config):
        part.num_hidden_layers = 2
    device = Device(torch.device("cuda", 0), torch.bfloat16, ops)
    with (
        mock.patch.object(Device, "open", return_value=device),
        mock.patch("transformers.AutoConfig.from_pretrained", return_value=config),
    ):
        chain = _chain(checkpoint)
    for name in ("linear", "attention", "experts", "conv"):
        setattr(ops, name, compared(name))
    for streams in (1, 5, 16, 64):
        _speak(chain, streams, 2)
    for name, rows in errors.items():
        (ours, plain), worst = np.mean(rows, 0), np.max(rows, 0)
        print(f"{name}, {len(rows)} calls: {ours:.4f} (worst {worst[0]:.4f}); plain bf16 {plain:.4f} ({worst[1]:.4f})")
    if not all(np.mean(rows, 0)[0] <= 1.1 * np.mean(rows, 0)[1] for rows in errors.values()):
        raise SystemExit("a kernel is further from float32 than plain bf16 is")
