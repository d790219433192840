"""The speech figures in docs/performance.md."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from omnitriton.bench import load
from omnitriton.bench.target import Target
from omnitriton.bench.workload import Workload
from omnitriton.client import Client
from tools.bench import baseline_qwen3_omni, check_graphs, check_precision
from tools.bench.serving import RUNS, apart, gateway, measure, served
from tools.checkpoints import presets

TOKENS = 100
FRAMES = 250
TEMPLATE_TOKENS = 8  # that the chat template adds to a prompt
CHATS = [Workload("chat", n, max(4, 8 // n), TOKENS - TEMPLATE_TOKENS, TOKENS, FRAMES) for n in (1, 16, 64)]
SENTENCE = Workload("speech", words=20, frames=89)
SENTENCES = {n: replace(SENTENCE, streams=n, requests=max(4, 16 // n)) for n in (1, 8, 64, 256, 1024)}
RATES = [replace(SENTENCE, rate=rate, requests=3 * rate) for rate in (10, 50, 100)]


def omni(folder: Path) -> None:
    with served(presets.write_omni(folder)) as target:
        measure(target, CHATS, RUNS)
        _count_graphed(target)


def omni_baseline(_: Path) -> None:
    print(f"transformers, one stream: {json.dumps(apart(baseline_qwen3_omni.qwen3_omni, TOKENS, FRAMES))}", flush=True)


def omni_checks(folder: Path) -> None:
    """The card cannot hold the thinker in float32, so that check takes its first layers."""
    apart(check_graphs.graphed_equals_eager, presets.write_omni(folder), (1, 16, 64))
    shallow = presets.write_omni(folder / "shallow", thinker_layers=8)
    apart(check_precision.against_float32, shallow, ("thinker", "talker", "code2wav"))


def tts(folder: Path) -> None:
    """The first start fills the kernel cache, so the second is a restart."""
    with served(presets.write_tts(folder)):
        pass
    tts_restarted(folder)


def tts_restarted(folder: Path) -> None:
    with served(folder) as target:
        waits = [1e3 * (timing.first_audio or 0) for timing in load.run(target, SENTENCES[1])]
        print(f"The first request's first audio took {waits[0]:.1f} ms; the median is {np.median(waits):.1f}.")
        measure(target, [SENTENCES[streams] for streams in (1, 8, 64, 256)], RUNS)
        print("An overload, 256 streams straight after it, and Poisson arrivals:")
        measure(target, [SENTENCES[1024], SENTENCES[256], *RATES])
        with gateway(target) as over_http:
            print("Through the gateway:")
            measure(over_http, [SENTENCES[1], SENTENCES[64]])
        _count_graphed(target)


def tts_checks(folder: Path) -> None:
    apart(check_graphs.graphed_equals_eager, presets.write_tts(folder), (1, 4, 8, 16, 32, 64, 256))
    apart(check_precision.against_float32, folder, ("talker", "code2wav"))


def _count_graphed(target: Target) -> None:
    with Client(target.url) as client:
        talker = client.status()["stages"]["talker"]
    print(f"{talker['graphed_steps']} of the talker's {talker['steps']} steps ran from CUDA graphs.", flush=True)
