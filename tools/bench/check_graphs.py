"""On a GPU: CUDA graphs against eager launches, and how evenly the random routers spread their tokens."""

import gc
import random
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from omnitriton.engine.codec_runner import Chunk
from omnitriton.families import registry
from omnitriton.kernels.operands import Experts
from omnitriton.ops.fused import FusedOps
from omnitriton.ops.plain import PlainOps
from omnitriton.protocol.messages import Prompt, Speech
from omnitriton.protocol.parameters import Parameters, Sampling
from omnitriton.protocol.settings import Settings
from omnitriton.protocol.topology import STAGES
from tools.local_chain import LocalChain

REPORTED = (1, 16, 64)  # the batches whose experts are counted
USER_TURN = [151644, 872]
ASSISTANT_TURN = [151644, 77091, 198]
PLAIN = PlainOps()


def _chain(checkpoint: Path, **given: Any) -> LocalChain:
    gc.collect()
    torch.cuda.empty_cache()
    settings = Settings(
        str(checkpoint), load_format="dummy", spoken_system_prompt="none", max_cache_tokens=20_000, **given
    )
    family = registry.load(settings)
    return LocalChain(
        {
            stage: registry.build_worker(stage, settings)
            for stage in STAGES[1 if "chat" in family.capabilities.fronts else 2 :]
        }
    )


def _speak(chain: LocalChain, streams: int, length: int) -> list[tuple[list[int], list[list[int]], bytes]]:
    """Each stream's tokens, codes and samples. The codec gets fixed chunks, since live ones depend on the clock."""
    draw = random.Random(streams)
    frames = Sampling(min_tokens=length, max_tokens=length)
    traces = []
    for seed in range(streams):
        if "thinker" in chain.workers:
            tokens = [*USER_TURN, *(draw.randrange(1000, 150_000) for _ in range(95)), *ASSISTANT_TURN]
            parameters = Parameters(max_tokens=length, ignore_eos=True, temperature=0.7, seed=seed, talker=frames)
            traces.append(chain.start(Prompt(tokens, "text_input", parameters, voice="ethan"), "thinker")[1])
        else:
            traces.append(chain.start(Speech(f"Number {draw.random()}", Parameters(seed=seed, talker=frames)))[1])
    chain.settle()
    codes = np.array([trace.codes for trace in traces])
    runner = chain.workers["code2wav"].runner
    audio = []
    for at in range(0, length, step := min(4, runner.most_frames // streams)):
        audio.append(runner.run([Chunk(slot, at, own[at : at + step]) for slot, own in enumerate(codes)]))
    return [(trace.tokens, trace.codes, b"".join(own)) for trace, *own in zip(traces, *audio, strict=True)]


def graphed_equals_eager(checkpoint: Path, batches: tuple[int, ...]) -> None:
    """At full depth. The eager run also counts the distinct experts that a decoding step hits in each layer."""
    chain = _chain(checkpoint)
    graphed = [_speak(chain, streams, 24) for streams in batches]
    del chain
    chain = _chain(checkpoint, enforce_eager=True)
    hits = defaultdict(list)
    fused = FusedOps.experts

    def counting(
        ops: FusedOps, x: torch.Tensor, layer: Experts, slots: torch.Tensor, into: torch.Tensor
    ) -> torch.Tensor:
        if len(x) in REPORTED and bool((slots >= 0).all()):
            chosen = PLAIN.route(x, layer)[0][:, : layer.top_k]
            hits[layer.top_k, len(layer.up) - layer.shared, len(x)].append(len(chosen.unique()))
        return fused(ops, x, layer, slots, into)

    with mock.patch.object(FusedOps, "experts", counting):
        eager = [_speak(chain, streams, 24) for streams in batches]
    uneven = False
    for (top, total, streams), counts in sorted(hits.items()):
        chance = total * (1 - (1 - top / total) ** streams)
        uneven |= np.mean(counts) < 0.98 * chance
        print(f"top {top} of {total}, {streams} streams: {np.mean(counts):.1f} experts; by chance {chance:.1f}")
    for ours, theirs in zip(graphed, eager, strict=True):
        same = sum(a == b for a, b in zip(ours, theirs, strict=True))
        loudness = np.frombuffer(ours[0][2], np.int16).std()
        print(
            f"graphed = eager in tokens, codes and samples: {same} of {len(ours)} streams (RMS {loudness:.0f})",
            flush=True,
        )
    if uneven:
        raise SystemExit("the random routers favour some experts, which would flatter the figures")
    if graphed != eager:
        raise SystemExit("graphed and eager outputs differ")
