"""MiMo-Audio's published shape, and a tiny checkpoint in its format, with its audio tokenizer's folder beside it.

python -m tools.checkpoints.tiny_mimo_audio FOLDER
"""

import json
import math
import sys
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from omnitriton.families.mimo_audio import AUDIO_TOKENIZER, MimoAudio
from omnitriton.families.mimo_audio.audio_decoder import AudioDecoder
from omnitriton.families.mimo_audio.audio_encoder import AudioEncoder
from omnitriton.families.mimo_audio.model import TalkerModel, backbone
from omnitriton.families.mimo_audio.stages import ANY_MARKS
from omnitriton.families.mimo_audio.template import Template
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.weights import MetaWeights
from omnitriton.protocol.settings import Settings

# Each size is the published one, and then the tiny one.
MODEL_SIZES = {
    "vocab_size": (151_680, 512),
    "hidden_size": (4096, 64),
    "intermediate_size": (11_008, 96),
    "num_hidden_layers": (36, 2),
    "num_attention_heads": (32, 4),
    "num_key_value_heads": (8, 2),
    "head_dim": (128, 16),
    "local_dim": (1024, 32),
    "input_local_dim": (1024, 32),
    "local_layers": (16, 1),
    "local_attn_heads": (64, 2),
    "local_ffn_dim": (4096, 48),
    "input_local_layers": (6, 1),
}
MODEL = {
    "architectures": ["MiMoAudioModel"],
    "model_type": "qwen2",
    "attention_bias": True,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "rope_theta": 640_000,
    "group_size": 4,
    "audio_channels": 8,
    "speech_vocab_size": "1025-1025-129-129-129-129-129-129",
    "speech_zeroemb_idx": "1024-1024-128-128-128-128-128-128",
    "delay_pattern": "0-1-2-3-4-5-6-7",
    "input_full_attention": True,
}
TOKENIZER_SIZES = {
    "d_model": (1280, 32),
    "encoder_layers": (32, 2),
    "encoder_skip_layer_id": (3, 1),
    "encoder_attention_heads": (20, 2),
    "encoder_ffn_dim": (5120, 48),
    "decoder_layers": (32, 2),
    "decoder_attention_heads": (20, 2),
    "decoder_ffn_dim": (5120, 48),
    "vocoder_dim": (256, 32),
    "vocoder_intermediate_dim": (1024, 48),
    "vocoder_num_layers": (16, 2),
    "vocoder_attention_heads": (16, 2),
}
TOKENIZER = {
    "sampling_rate": 24_000,
    "nfft": 960,
    "window_size": 960,
    "hop_length": 240,
    "n_mels": 128,
    "avg_pooler": 2,
    "num_quantizers": 20,
    "codebook_size": [1024] * 2 + [128] * 18,
    "vocoder_attn_window_size": [40, 10],
}


def describe(folder: Path, tiny: bool = False) -> Path:
    """All that `--load-format dummy` needs. It gives the model's folder."""
    _write_config(folder / Path(AUDIO_TOKENIZER).name, TOKENIZER, TOKENIZER_SIZES, tiny)
    return _write_config(folder / "MiMo-Audio-7B-Instruct", MODEL, MODEL_SIZES, tiny)


def _write_config(folder: Path, fixed: dict[str, Any], sizes: dict[str, tuple[int, int]], tiny: bool) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fixed | {key: pair[tiny] for key, pair in sizes.items()}))
    return folder


def tensors_read(family: MimoAudio) -> list[dict[str, tuple[int, ...]]]:
    """Of the model and of its audio tokenizer, by all the stages together."""
    model = MetaWeights(torch.bfloat16)
    TalkerModel(model, family.config, backbone(model, family.config), ANY_MARKS)
    tokenizer = MetaWeights(torch.bfloat16)
    for half in AudioEncoder, AudioDecoder:
        half(tokenizer, family.tokenizer_config)
    return [model.saved_shapes, tokenizer.saved_shapes]


def _random(name: str, shape: tuple[int, ...]) -> Tensor:
    """NumPy's old generator never changes, so recorded outputs stay true."""
    draw = torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape))
    if len(shape) == 1:
        return 1 + draw * 0.2 if name.endswith("weight") else draw * 0.05
    if name.endswith("embed") or "embed_tokens" in name or "speech_embeddings" in name:
        return draw * 0.5
    return draw * (2 if "q_proj" in name else 1) / math.sqrt(math.prod(shape[1:]))


def _teach(tensors: dict[str, Tensor], template: Template) -> None:
    """Makes it write whole words, mostly speak if it may, and end before long."""
    marks = template.marks
    head = tensors["lm_head.weight"]
    for at, token in enumerate(template.tokenizer.convert_ids_to_tokens(range(len(head)))):
        if at not in (marks.patch, marks.end_of_speech, *marks.ends_of_turn) and (len(token) < 4 or token[0] == "<"):
            head[at] = 0
    _make_a_constant_channel(tensors)
    head[:, 0] = 0
    head[[marks.patch, marks.end_of_speech]] *= 0.5
    head[marks.patch, 0] = 0.9
    head[marks.end_of_speech, 0] = 0.5


def _make_a_constant_channel(tensors: dict[str, Tensor]) -> None:
    """The first of the backbone's, through which the head can have a bias."""
    for name, tensor in tensors.items():
        if name.startswith("model.layers") and name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor[0] = 0
    tensors["model.embed_tokens.weight"][:, 0] = 0
    tensors["speech_group_downcast.weight"][0] = 0
    tensors["model.layers.0.self_attn.v_proj.weight"][0] = 0
    tensors["model.layers.0.self_attn.v_proj.bias"][0] = 1
    tensors["model.layers.0.self_attn.o_proj.weight"][0, 0] = 8
    tensors["model.norm.weight"][0] = 1


def write(folder: Path) -> Path:
    model_folder = describe(folder, tiny=True)
    family = MimoAudio(Settings(str(model_folder)), Checkpoint(str(model_folder), dummy=True))
    template = Template(family)
    template.tokenizer.eos_token = "<|im_end|>"
    template.tokenizer.save_pretrained(model_folder)
    model, tokenizer = ({name: _random(name, shape) for name, shape in read.items()} for read in tensors_read(family))
    _teach(model, template)
    for tensors, own in (model, model_folder), (tokenizer, family.audio_tokenizer.folder):
        save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, own / "model.safetensors")
    return model_folder


if __name__ == "__main__":
    write(Path(sys.argv[1]))
