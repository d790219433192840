"""The figures in docs/performance.md for VoxCPM2, Ming, OmniVoice, Fish Speech and Voxtral."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from tools.bench.media_rows import CLONE
from tools.bench.serving import RUNS, measure, served
from tools.bench.speech import SENTENCE
from tools.checkpoints.voice_presets import describe

SENTENCE_OF_WHOLE_PATCHES = replace(SENTENCE, frames=88)
ROWS = [replace(SENTENCE_OF_WHOLE_PATCHES, requests=4), replace(SENTENCE_OF_WHOLE_PATCHES, streams=32, requests=2)]
CLONED = replace(CLONE, frames=88, requests=4)


def speak(kind: str, folder: Path) -> None:
    with served(describe(folder, kind)) as target:
        measure(target, ROWS, RUNS)
        if kind != "voxtral":
            print("Each with a clip of its own to clone:")
            measure(target, [CLONED])


voxcpm2 = partial(speak, "voxcpm2")
ming = partial(speak, "ming")
ming_moe = partial(speak, "ming_moe")
omnivoice = partial(speak, "omnivoice")
fish = partial(speak, "fish")
voxtral = partial(speak, "voxtral")
