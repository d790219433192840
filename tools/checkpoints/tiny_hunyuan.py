"""HunyuanImage-3.0's published shape, and a tiny checkpoint in its format.

python -m tools.checkpoints.tiny_hunyuan FOLDER
"""

import json
import math
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from omnitriton.families.hunyuan_image import ARCHITECTURE, backbone, template
from omnitriton.families.hunyuan_image.config import SYSTEM_PROMPTS, Config, read_config
from omnitriton.families.hunyuan_image.image_encoder import ImageEncoder
from omnitriton.families.hunyuan_image.patches import PatchesOut
from omnitriton.families.hunyuan_image.vae import VaeDecoder
from omnitriton.layers.weights import Part
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.weights import MetaWeights

SYSTEM_FILE = '''raise SystemExit("this file must never be run")
unified_system_prompt_en = """
You see and you draw, and you say why.
"""
'''
BASE = {"sequence_template": "pretrain", "bot_task": "image", "use_system_prompt": "None", "diff_guidance_scale": 5.0}
INSTRUCT = {
    "sequence_template": "instruct",
    "bot_task": "think_recaption",
    "use_system_prompt": "en_unified",
    "diff_guidance_scale": 2.5,
}
COMMON = {"do_sample": True, "temperature": 0.6, "top_k": 1024, "top_p": 0.95, "drop_think": False, "flow_shift": 3.0}


def config(tiny: bool = False, layers: int = 32) -> dict[str, Any]:
    def pick(published: Any, small: Any) -> Any:
        return small if tiny else published

    width = pick(4096, 64)
    sight = pick(1152, 32)
    scale = pick(16, 4)
    return {
        "architectures": [ARCHITECTURE],
        "model_type": "hunyuan_image_3_moe",
        "auto_map": {"AutoConfig": "configuration_hunyuan_image_3.HunyuanImage3Config"},
        "vocab_size": pick(133_120, 1024),
        "hidden_size": width,
        "hidden_act": "silu",
        "num_hidden_layers": layers,
        "num_attention_heads": pick(32, 8),
        "num_key_value_heads": pick(8, 2),
        "attention_head_dim": pick(128, 16),
        "num_experts": pick(64, 8),
        "moe_topk": [pick(8, 3)] * layers,
        "moe_intermediate_size": [pick(3072, 32)] * layers,
        "num_shared_expert": [1] * layers,
        "use_mixed_mlp_moe": True,
        "use_qk_norm": True,
        "max_position_embeddings": pick(22_800, 2048),
        "rms_norm_eps": 1e-5,
        "rope_theta": pick(10_000.0, 100.0),
        "rope_scaling": {"type": "custom"},
        "patch_embed_hidden_dim": pick(1024, 32),
        "image_base_size": pick(1024, 64),
        "vae_downsample_factor": [scale, scale],
        "vae": {
            **{"in_channels": 3, "out_channels": 3, "sample_size": 384, "sample_tsize": 96},
            "block_out_channels": pick([128, 256, 512, 1024, 1024], [32, 64, 64]),
            "latent_channels": pick(32, 8),
            "layers_per_block": pick(2, 1),
            "ffactor_spatial": scale,
            "ffactor_temporal": pick(4, 2),
            "scaling_factor": 0.562679178327931,
        },
        "vit": {
            **{"_attn_implementation": "sdpa", "attention_dropout": 0.0, "num_channels": 3, "use_return_dict": True},
            **{"output_attentions": False, "output_hidden_states": False},
            "hidden_act": "gelu_pytorch_tanh",
            "hidden_size": sight,
            "intermediate_size": pick(4304, 48),
            "layer_norm_eps": 1e-6,
            "num_attention_heads": pick(16, 2),
            "num_hidden_layers": pick(27, 1),
            "num_patches": pick(256, 16),
            "patch_size": 16,
        },
        "vit_processor": {"max_num_patches": pick(1024, 32), "patch_size": 16, "resample": 2},
        "vit_aligner": {"projector_type": "mlp_gelu", "input_dim": sight, "n_embed": width, "depth": 2},
    }


def describe(folder: Path, shape: dict[str, Any], habits: dict[str, Any] = INSTRUCT) -> Path:
    """All that `--load-format dummy` needs."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(shape))
    (folder / "generation_config.json").write_text(json.dumps(COMMON | {"diff_infer_steps": 50} | habits))
    return folder


class _Ledger(MetaWeights):
    """Lists whole tensors, even where a part is read."""

    def _read_part(self, names: Sequence[str], shape: tuple[int, ...], part: Part) -> Tensor:
        return self._read(names, shape)[part]


def tensors_read(shape: Config) -> dict[str, tuple[int, ...]]:
    """By the three stages together, on the meta device."""
    ledger = _Ledger(torch.bfloat16)
    backbone.load_head(ledger, shape, backbone.load_decoder(ledger, shape))
    for load in backbone.load_table, ImageEncoder, PatchesOut:
        load(ledger, shape)
    VaeDecoder(ledger, shape.vae)
    return ledger.shapes


def _random(name: str, shape: tuple[int, ...]) -> Tensor:
    """NumPy's old generator never changes, so recorded outputs stay true."""
    draw = torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape))
    if len(shape) == 1:
        return 1 + draw * (0.6 if "y_layernorm" in name else 0.2) if name.endswith("weight") else draw * 0.05
    if "wte" in name:
        return draw
    return draw * (0.5 if name.startswith("vae") else 1) / math.sqrt(math.prod(shape[1:]))


def _teach(tensors: dict[str, Tensor], ids: dict[str, int]) -> None:
    """Makes it write whole words, close its sections before long, and name a ratio after a size."""
    head = tensors["lm_head.weight"]
    table = tensors["model.wte.weight"]
    for token, at in ids.items():
        if token.startswith("<img_ratio"):
            head[at] = head[at] / 4 + table[ids["<img_size_64>"]] / 10
        elif token in ("</think>", "</recaption>"):
            head[at] = 1.9 * head[at] - table[ids["<recaption>"]] / 32
        elif len(token) < 4 or token.startswith("<"):
            head[at] = 0
    head[ids["<recaption>"]] = table[ids["</think>"]] / 8


def write(folder: Path, habits: dict[str, Any] = INSTRUCT) -> Path:
    shape = read_config(Checkpoint(str(describe(folder, config(tiny=True, layers=2), habits))))
    (folder / SYSTEM_PROMPTS).write_text(SYSTEM_FILE)
    tokenizer = template.stand_in(shape.vocab_size, [*template.marks(shape), "<timestep>", "<pad>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    tensors = {name: _random(name, size) for name, size in tensors_read(shape).items()}
    _teach(tensors, tokenizer.get_vocab())
    files = {name: f"model-000{1 + name.startswith('model.')}-of-0002.safetensors" for name in tensors}
    for file in set(files.values()):
        own = {name: tensor.bfloat16() for name, tensor in tensors.items() if files[name] == file}
        save_file(own, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


if __name__ == "__main__":
    write(Path(sys.argv[1]))
