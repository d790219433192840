"""Ming-flash-omni 2.0's published shape, and a tiny checkpoint in its format.

python -m tools.checkpoints.tiny_ming_flash FOLDER
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from safetensors.torch import save_file

from omnitriton.families.ming_flash import MingFlash, config, talker, template
from omnitriton.families.ming_flash.thinker import thinker_model
from omnitriton.families.ming_flash.towers import MingTowers
from omnitriton.families.ming_tts.code2wav import VaeDecoder
from omnitriton.families.ming_tts.model import TalkerModel
from omnitriton.families.ming_tts.reference_audio import VaeEncoder
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.tokenizer import stand_in_tokenizer
from omnitriton.loading.weights import MetaWeights
from omnitriton.protocol.settings import Settings
from tools.checkpoints import tiny_voices, voice_presets
from tools.checkpoints.random_weights import lasting_tensor
from tools.checkpoints.tiny_cosyvoice3 import write_clip_encoders

VOCABULARY = 512  # of the tiny one, whose last tokens are these
SPECIALS = (template.TURN_END, *template.PLACEHOLDERS.values(), *template.MARKS, *template.TOOL_TAGS)
PRESET = {"prompt_text": "So it began.", "prompt_wav_path": "data/spks/prompt.wav"}
PRESET_RATE = 44_100


def _sized(names: str, tiny: bool, *pairs: tuple[int, int]) -> dict[str, Any]:
    """Each pair is the tiny size and the published one."""
    return {name: pair[not tiny] for name, pair in zip(names.split(), pairs, strict=True)}


def _thinker(tiny: bool, layers: int) -> dict[str, Any]:
    llm = _sized("hidden_size intermediate_size num_hidden_layers", tiny, (64, 4096), (96, 9216), (3, layers))
    llm |= _sized("num_attention_heads num_key_value_heads vocab_size", tiny, (4, 32), (2, 4), (VOCABULARY, 157_184))
    llm |= _sized("num_experts num_experts_per_tok moe_intermediate_size", tiny, (16, 256), (3, 8), (32, 1024))
    llm |= _sized("n_group topk_group eos_token_id", tiny, (4, 8), (2, 4), (VOCABULARY - len(SPECIALS), 156_895))
    llm |= {"head_dim": 128, "num_shared_experts": 1, "first_k_dense_replace": 1, "router_type": "MultiRouter"}
    llm |= {"rope_scaling": {"type": "video_rope"}, "rope_theta": 2_400_000, "rms_norm_eps": 1e-6, "use_bias": False}
    vision = _sized("depth hidden_size intermediate_size num_heads", tiny, (2, 27), (32, 1152), (48, 4304), (2, 16))
    vision |= _sized("out_hidden_size num_position_embeddings", tiny, (48, 4096), (36, 2304))
    whisper = _sized("n_ctx n_head n_layer n_state", tiny, (200, 15_000), (2, 20), (2, 32), (32, 1280))
    audio = {"ds_kernel_size": 3, "ds_stride": 2, "norm_query_embeds": True}
    return {
        "model_type": MingFlash.model_types[0],
        "llm_config": llm,
        "vision_config": vision | {"deepstack_visual_indexes": [0] if tiny else [8, 16, 24]},
        "audio_config": audio | {"whisper_encoder_config": whisper | {"n_mels": 128}},
        "mlp_depth": 2,
    }


def describe(folder: Path, tiny: bool = False, layers: int = 32) -> Path:
    """All that `--load-format dummy` needs. The talker has the sizes of Ming-omni-tts-0.5B."""
    voice = voice_presets.ming(tiny)["config.json"]
    blocks = voice["aggregator_config"] | {"in_channels": voice["audio_tokenizer_config"]["enc_kwargs"]["latent_dim"]}
    patches = {key: voice["ditar_config"][key] for key in ("patch_size", "history_patch_size")}
    files = {
        "config.json": _thinker(tiny, layers),
        "preprocessor_config.json": {"min_pixels": 4096, "max_pixels": 16_777_216},
        f"{config.TALKER}/config.json": {"flowmodel": blocks, "aggregator": blocks, "steps": 10} | patches,
        f"{config.TALKER_LLM}/config.json": voice["llm_config"],
        f"{config.VAE}/config.json": voice["audio_tokenizer_config"],
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def tensors_read(folder: Path) -> dict[str, dict[str, tuple[int, ...]]]:
    """Of each subfolder, by all the stages together."""
    family = MingFlash(Settings(str(folder)), Checkpoint(str(folder), dummy=True))
    read = {subfolder: MetaWeights(torch.bfloat16) for subfolder in ("", config.TALKER, config.VAE)}
    MingTowers(read[""], family.config, dict.fromkeys(template.PLACEHOLDERS, 0))
    thinker_model(read[""], family.config.llm_config)
    TalkerModel(read[config.TALKER], family.talker_config, talker.NAMES)
    vae = talker.of_vae(read[config.VAE])
    VaeDecoder(vae, family.talker_config.audio_tokenizer_config, 1)
    VaeEncoder(vae, family.talker_config.audio_tokenizer_config)
    return {subfolder: weights.saved_shapes for subfolder, weights in read.items()}


def preset_clip() -> np.ndarray:
    times = np.arange(round(1.3 * PRESET_RATE)) / PRESET_RATE
    return (0.4 * np.sin(900 * times * (1 + times)) * np.cos(7 * times)).astype(np.float32)


def _write_thinker(folder: Path, shapes: dict[str, tuple[int, ...]]) -> None:
    tokenizer = stand_in_tokenizer(
        VOCABULARY, {text: at for at, text in enumerate(SPECIALS, VOCABULARY - len(SPECIALS))}
    )
    tokenizer.add_tokens([*SPECIALS], special_tokens=True)
    tokenizer.save_pretrained(folder)
    tensors = {name: lasting_tensor(name, shape) for name, shape in shapes.items()}
    head = tensors["model.lm_head.weight"]
    head[:256] = 0  # so that it writes whole words
    head[-len(SPECIALS) :] = 0
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, folder / "model.safetensors")


def write(folder: Path) -> Path:
    shapes = tensors_read(describe(folder, tiny=True))
    _write_thinker(folder, shapes.pop(""))
    for subfolder, own in shapes.items():
        tensors = {name: tiny_voices.voice_tensor(name, shape) for name, shape in own.items()}
        save_file(tensors, folder / subfolder / "model.safetensors")
    tiny_voices.write_byte_tokenizer(folder / config.TALKER_LLM, tiny_voices.MING_TOKENS.split())
    write_clip_encoders(folder / config.TALKER, ("campplus.onnx",))
    clip = folder / config.TALKER / PRESET["prompt_wav_path"]
    clip.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(clip, preset_clip(), PRESET_RATE, "FLOAT")
    (folder / config.PRESETS_FILE).write_text(json.dumps({"DB30": PRESET}))
    return folder


if __name__ == "__main__":
    write(Path(sys.argv[1]))
