"""BAGEL's published shape, and a tiny checkpoint in its format.

python -m tools.checkpoints.tiny_bagel FOLDER
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from omnitriton.families.bagel import Bagel, backbone
from omnitriton.families.bagel.config import VAE_FILE, WEIGHT_FILE, Config
from omnitriton.families.bagel.dit import velocity_head
from omnitriton.families.bagel.latents import LatentEmbedder
from omnitriton.families.bagel.template import Template
from omnitriton.families.bagel.vae import VaeDecoder, VaeEncoder
from omnitriton.families.bagel.vision import Siglip
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.weights import MetaWeights
from omnitriton.protocol.settings import Settings
from tools.checkpoints.random_weights import lasting_tensor

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
TINY_VAE = {"ch": 32, "ch_mult": [1, 1, 1, 2], "num_res_blocks": 1}


def describe(folder: Path, tiny: bool = False) -> Path:
    """All that `--load-format dummy` needs. The published sizes are those of Qwen2.5-7B and SigLIP so400m."""
    llm: dict[str, Any] = dict(zip(SIZES, (64, 96, 2, 4) if tiny else (3584, 18_944, 28, 28), strict=True))
    llm |= {"vocab_size": 512 if tiny else 152_064, "num_key_value_heads": 2 if tiny else 4, "rope_theta": 1e6}
    vit = dict(zip(SIZES, (32, 48, 3, 2) if tiny else (1152, 4304, 27, 16), strict=True))
    files = {
        "config.json": {"model_type": "bagel", "max_latent_size": 32, "vae_config": TINY_VAE if tiny else {}},
        "llm_config.json": llm,
        "vit_config.json": vit | {"image_size": 980, "patch_size": 14},
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def tensors_read(config: Config) -> dict[str, dict[str, tuple[int, ...]]]:
    """Of each file, by all the stages together."""
    main = MetaWeights(torch.bfloat16)
    for load in backbone.understanding_decoder, backbone.words, Siglip, LatentEmbedder:
        load(main, config)
    velocity_head(main, config, backbone.generation_decoder(main, config))
    vae = MetaWeights(torch.bfloat16)
    for half in VaeEncoder, VaeDecoder:
        half(vae, config.vae)
    return {WEIGHT_FILE: main.saved_shapes, VAE_FILE: vae.saved_shapes}


def _teach(head: Tensor, template: Template) -> None:
    """Makes it write whole words, and end before long."""
    for token, at in template.tokenizer.get_vocab().items():
        if at == template.end:
            head[at] *= 1.6
        elif len(token) < 4 or token.startswith("<"):
            head[at] = 0


def write(folder: Path) -> Path:
    family = Bagel(Settings(str(folder)), Checkpoint(str(describe(folder, tiny=True)), dummy=True))
    template = Template(family)
    template.tokenizer.save_pretrained(folder)
    for file, shapes in tensors_read(family.config).items():
        tensors = {name: lasting_tensor(name, shape) for name, shape in shapes.items()}
        if file == WEIGHT_FILE:
            _teach(tensors["language_model.lm_head.weight"], template)
        save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, folder / file)
    return folder


if __name__ == "__main__":
    write(Path(sys.argv[1]))
