"""MammothModa2's shapes, and tiny checkpoints in its format.

python -m tools.checkpoints.tiny_mammoth FOLDER [dev]
"""

import base64
import json
import string
import sys
from itertools import product
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from omnitriton.families.mammoth import config as files
from omnitriton.families.mammoth.backbone import picture_weights, understanding
from omnitriton.families.mammoth.condition import Conditioner
from omnitriton.families.mammoth.stages import VisionTowers
from omnitriton.families.mammoth.template import PICTURE_MARKS, STAND_IN
from omnitriton.families.mammoth.transformer import Transformer
from omnitriton.families.mammoth.vae import VaeDecoder
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.weights import MetaWeights
from tools.checkpoints.random_weights import lasting_tensor

TEXT = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
VISION = ("hidden_size", "intermediate_size", "depth", "num_heads")
DIT = ("hidden_size", "num_layers", "num_attention_heads", "num_kv_heads", "multiple_of", "axes_dim_rope")
WORDS = 512  # of the tiny ones
FIRST_PICTURE_TOKEN = WORDS + 421  # as many marks come between as in the published ones
CODEBOOK = 48


def _config(dev: bool, tiny: bool) -> dict[str, Any]:
    first = FIRST_PICTURE_TOKEN if tiny else 152_064
    text: dict[str, Any] = dict(zip(TEXT, (64, 96, 4, 4, 2) if tiny else (3584, 18_944, 28, 28, 4), strict=True))
    sections = (4, 2, 2) if tiny else (16, 24, 24)
    text |= {"vocab_size": first, "rope_theta": 1e6, "rms_norm_eps": 1e-6}
    text |= {"rope_scaling": {"rope_type": "default", "mrope_section": sections}} | ({"head_dim": 16} if dev else {})
    vision: dict[str, Any] = dict(zip(VISION, (32, 40, 3, 2) if tiny else (1280, 3420, 32, 16), strict=True))
    vision |= {"out_hidden_size": text["hidden_size"], "patch_size": 16 if dev else 14}
    vision |= {"hidden_act": "gelu_pytorch_tanh" if dev else "silu"}
    if tiny:
        vision |= (
            {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 36}
            if dev
            else {"fullatt_block_indexes": [1]}
        )
    llm: dict[str, Any] = {"model_type": "mammothmoda2_qwen3_vl" if dev else "mammothmoda2_qwen2_5_vl"}
    llm |= {"text_config": text, "vision_config": vision, "gen_vocab_start_index": first, "tie_word_embeddings": False}
    llm |= {"gen_vocab_size": 64 if tiny else 32_800, "moe_type": "ffn-1:3" if tiny else "ffn-14:28"}
    if tiny:
        llm |= {"vision_start_token_id": WORDS + 9, "image_token_id": WORDS + 12, "video_token_id": WORDS + 13}
    dit = dict(zip(DIT, (48, 2, 4, 2, 16, [4] * 3) if tiny else (2520, 16, 21, 7, 256, [40] * 3), strict=True))
    vae = {  # FLUX's
        "block_out_channels": [32] * 4 if tiny else [128, 256, 512, 512],
        "layers_per_block": 1 if tiny else 2,
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
        **{"latent_channels": 16, "scaling_factor": 0.3611, "shift_factor": 0.1159},
        **{"use_quant_conv": False, "use_post_quant_conv": False},
    }
    return {
        "model_type": "mammothmoda2",
        "llm_config": llm,
        "gen_dit_config": dit | {"timestep_scale": 1000.0, "axes_lens": [1024, 1664, 1664]},
        "gen_vae_config": vae,
        "gen_image_condition_refiner_config": {"num_queries": 8 if tiny else 128},
        "gen_condition_mode": "text_image",
    } | ({"gen_condition_layers": [-1, -2, -4], "gen_text_condition_with_answer": True} if dev else {})


def describe(folder: Path, tiny: bool = False, dev: bool = False) -> Path:
    """All that `--load-format dummy` needs. The published sizes are Preview's, as docs/models.md has them."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(_config(dev, tiny)))
    return folder


def tensors_read(folder: Path) -> dict[str, tuple[int, ...]]:
    """By all the stages together."""
    weights = MetaWeights(torch.bfloat16)
    config = Checkpoint(str(folder)).config(files.Config)
    for load in VisionTowers, understanding, picture_weights, Conditioner, Transformer, VaeDecoder:
        load(weights, config)
    return weights.saved_shapes


def _write_vocabulary(folder: Path) -> None:
    """Bytes, and then words of one and two letters."""
    letters = string.ascii_lowercase
    words = [" " + "".join(word) for length in (1, 2) for word in product(letters, repeat=length)]
    tokens = [bytes([byte]) for byte in range(256)] + [word.encode() for word in words[: WORDS - 256]]
    ranks, names = (folder / name for name in files.VOCABULARY_FILES)
    ranks.write_text("".join(f"{base64.b64encode(token).decode()} {at}\n" for at, token in enumerate(tokens)))
    names.write_text("\n".join([*PICTURE_MARKS, *(f"<|visual token {at:06}|>" for at in range(CODEBOOK))]))
    (folder / "chat_template.jinja").write_text(STAND_IN)


def write(folder: Path, dev: bool = False) -> Path:
    _write_vocabulary(describe(folder, tiny=True, dev=dev))
    start = FIRST_PICTURE_TOKEN + 8
    tokens = {"eol_token_id": start - 8, "visual_token_start_id": start, "visual_token_end_id": start + CODEBOOK}
    (folder / files.PICTURE_SAMPLING_FILE).write_text(json.dumps(tokens | {"do_sample": True}))
    (folder / "preprocessor_config.json").write_text(json.dumps({"min_pixels": 3136, "max_pixels": 200_704}))
    tensors = {name: lasting_tensor(name, shape) for name, shape in tensors_read(folder).items()}
    head = tensors["llm_model.lm_head.weight"]
    head[:256] = 0  # so that it writes whole words
    head[WORDS:] = 0
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


if __name__ == "__main__":
    write(Path(sys.argv[1]), "dev" in sys.argv[2:])
