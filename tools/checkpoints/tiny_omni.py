"""Writes a tiny Qwen3-Omni checkpoint in the published format: python -m tools.checkpoints.tiny_omni FOLDER"""

import sys
from pathlib import Path

import transformers

from omnitriton.families.qwen3_omni.processor import stand_in_processor
from tools.checkpoints.presets import qwen3_omni
from tools.checkpoints.random_weights import randomise


def write(folder: Path, speaks: bool = True) -> Path:
    config = qwen3_omni(tiny=True)
    config.enable_audio_output = speaks
    model = transformers.Qwen3OmniMoeForConditionalGeneration(config)
    randomise(model)
    model.save_pretrained(folder, max_shard_size="40MB")
    stand_in_processor(config).save_pretrained(folder)
    return folder


if __name__ == "__main__":
    write(Path(sys.argv[1]))
