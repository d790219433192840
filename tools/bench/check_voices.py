"""Checks the kernels and CUDA graphs of the families in `voice_presets` against plain PyTorch on the same GPU.

Sampled frames feed back, so a rounding error grows. That is why this takes the tiny shapes, in float32.
"""

from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np

from omnitriton.families import registry
from omnitriton.ops.plain import PlainOps
from omnitriton.protocol.messages import Speech
from omnitriton.protocol.parameters import Parameters, Sampling
from omnitriton.protocol.settings import Settings
from tools.bench.serving import apart
from tools.checkpoints.voice_presets import PRESETS, describe
from tools.local_chain import LocalChain

STREAMS = 3
FRAMES = Sampling(min_tokens=16, max_tokens=16)
TOLERANCE = 0.01  # of the samples' RMS


def _speak(folder: Path, plain: bool) -> np.ndarray:
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 64}
    settings = Settings(str(folder), load_format="dummy", dtype="float32", enforce_eager=plain, **sizes)
    with mock.patch("omnitriton.ops.device.select_ops", lambda *_: PlainOps()) if plain else nullcontext():
        chain = LocalChain({stage: registry.build_worker(stage, settings) for stage in ("talker", "code2wav")})
    traces = [chain.start(Speech("Go on. " * n, Parameters(seed=n, talker=FRAMES)))[1] for n in range(1, STREAMS + 1)]
    while not all(trace.ended for trace in traces):
        chain.turn()
    return np.concatenate([trace.audio for trace in traces]).astype(float)


def fused_equals_plain(folder: Path, kind: str) -> None:
    fused, plain = (_speak(describe(folder, kind, tiny=True), each) for each in (False, True))
    error = np.linalg.norm(fused - plain) / np.linalg.norm(plain)
    print(f"{kind}: the relative error of {len(plain)} samples is {error:.5f} (RMS {plain.std():.0f})", flush=True)
    if not error < TOLERANCE:
        raise SystemExit("the fused and the plain operations differ")


def checks(folder: Path) -> None:
    for kind in PRESETS:
        apart(fused_equals_plain, folder / kind, kind)
