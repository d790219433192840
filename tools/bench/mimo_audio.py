"""MiMo-Audio's figures in docs/performance.md, and a check of its fast path."""

from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np

from omnitriton.bench.recordings import recording
from omnitriton.bench.workload import QUESTION, Workload
from omnitriton.client import Client
from tools.bench.check_voices import TOLERANCE
from tools.bench.serving import RUNS, measure, served
from tools.bench.voices import SENTENCE_OF_WHOLE_PATCHES
from tools.checkpoints import tiny_mimo_audio

SPEECH = replace(SENTENCE_OF_WHOLE_PATCHES, requests=2)
DIALOGUE = Workload("chat", requests=2, audio=QUESTION, tokens=64, frames=176)
TRANSCRIPT = Workload("transcribe", requests=2, audio=QUESTION, tokens=24)
ROWS = [replace(row, streams=streams) for row in (SPEECH, DIALOGUE, TRANSCRIPT) for streams in (1, 16)]


def speak(folder: Path) -> None:
    with served(tiny_mimo_audio.describe(folder), gpu_memory="32GiB") as target:
        measure(target, ROWS, RUNS)


def _answers(folder: Path, **settings: str) -> tuple[list[str], np.ndarray]:
    question = recording(3, 24_000, Random(0))
    # The tiny head gives many tokens one score, and at the edge of top-p the kernel keeps all of a tie.
    options = {"top_p": 1, "trim_silence": False, "talker": {"min_tokens": 60, "max_tokens": 60}}
    sizes = {"max_num_seqs": "4", "max_num_batched_tokens": "64", "dtype": "float32"}
    with served(folder, load_format="auto", **sizes, **settings) as target, Client(target.url) as client:
        streams = [client.chat(audio=question, seed=seed, **options) for seed in (1, 2)]
        streams.append(client.transcribe(question, max_tokens=8))
        replies = [stream.result() for stream in streams]
    return [reply.text for reply in replies], np.concatenate([reply.audio for reply in replies]).astype(float)


def checks(folder: Path) -> None:
    """The tiny checkpoint on the GPU against the CPU, in float32, since sampled patches feed back."""
    model = tiny_mimo_audio.write(folder)
    wanted_texts, wanted = _answers(model, device="cpu")
    texts, samples = _answers(model)
    error = np.linalg.norm(samples - wanted) / np.linalg.norm(wanted)
    print(f"The relative error of {len(wanted)} samples is {error:.5f}; the same texts: {texts == wanted_texts}")
    if texts != wanted_texts or not error < TOLERANCE:
        raise SystemExit("the GPU and the CPU differ")
