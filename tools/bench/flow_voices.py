"""The flow-matching voices' figures in docs/performance.md."""

import io
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from omnitriton.bench.workload import Workload
from omnitriton.client import SAMPLE_RATE, Client
from omnitriton.protocol.lazy import lazy
from tools.bench.serving import RUNS, apart, measure, served

# Every client process imports this module, for `Cloned`.
baseline_qwen2_5_omni = lazy("tools.bench.baseline_qwen2_5_omni")
check_flow = lazy("tools.bench.check_flow")
tiny_cosyvoice3 = lazy("tools.checkpoints.tiny_cosyvoice3")
tiny_qwen2_5_omni = lazy("tools.checkpoints.tiny_qwen2_5_omni")


WORDS = 92
TOKENS = 50
FRAMES = 125  # the chat template brings the prompt to 100 tokens
CHATS = [Workload("chat", n, 4 if n == 1 else 2, WORDS, TOKENS, FRAMES) for n in (1, 16)]
CLIP_SECONDS = 5.2  # an average wait for the end of the flow's first block


@dataclass(frozen=True)
class Cloned(Workload):
    def parameters(self, draw: random.Random) -> dict[str, Any]:
        return super().parameters(draw) | {"voice": "clone"}


def sentences(kind: type[Workload], *streams: int) -> list[Workload]:
    return [kind("speech", n, 8 if n == 1 else 2, words=20, frames=89) for n in streams]


def qwen2_5_omni(folder: Path) -> None:
    tiny_qwen2_5_omni.config("7B").save_pretrained(folder)
    with served(folder) as target:
        ours = measure(target, CHATS, RUNS)[0]["seconds"]
    theirs = apart(baseline_qwen2_5_omni.time_one, WORDS, TOKENS, FRAMES)
    print(f"transformers, one stream: {json.dumps(theirs)}")
    print(f"The server took {ours:.2f} s, which is {theirs['seconds'] / ours:.1f} times as fast.", flush=True)


def cosyvoice3(folder: Path) -> None:
    with served(tiny_cosyvoice3.describe(folder), data_dir=str(folder)) as target:
        with Client(target.url) as client:
            add_clone(client)
        print(f"In a stored voice, from a clip of {CLIP_SECONDS} s:")
        measure(target, sentences(Cloned, 1, 16), RUNS)
        print("With no clip:")
        measure(target, sentences(Workload, 1, 16, 64))


def checks(folder: Path) -> None:
    tiny_qwen2_5_omni.config("7B").save_pretrained(folder / "qwen2.5-omni")
    for checkpoint in (folder / "qwen2.5-omni", tiny_cosyvoice3.describe(folder / "cosyvoice3")):
        apart(check_flow.against_one_pass, checkpoint)


def add_clone(client: Client) -> None:
    client.add_voice("clone", _clip(), " one" * 15)


def _clip() -> bytes:
    samples = np.random.default_rng(0).uniform(-0.3, 0.3, round(CLIP_SECONDS * SAMPLE_RATE))
    soundfile.write(file := io.BytesIO(), samples, SAMPLE_RATE, format="WAV")
    return file.getvalue()
