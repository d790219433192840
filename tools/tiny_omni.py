"""Writes a tiny Qwen3-Omni checkpoint in the published format: python -m tools.tiny_omni FOLDER"""

import sys
from pathlib import Path

import torch
import transformers

from omnitriton.families.qwen3_omni.processor import stand_in_processor
from tools.presets import qwen3_omni


def randomise(model: torch.nn.Module) -> None:
    """Stock initialisation leaves routers at zero and hides whole branches, so that any port would match."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in sorted(model.named_parameters()):
        if tensor.ndim == 1:
            gain = name.endswith(("weight", "scale", "gamma"))
            mean, deviation = float(gain), 0.2 if gain or name.endswith(("alpha", "beta")) else 0.02
        elif "embed_tokens" in name or "embedding" in name:
            mean, deviation = 0.0, 1.0
        else:
            inputs = tensor.shape[-1] if ".experts." in name else tensor[0].numel()
            mean, deviation = 0.0, (0.6 if name.startswith("code2wav.decoder") else 1.0) * inputs**-0.5
        tensor.data.normal_(mean, deviation, generator=generator)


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
