"""Tiny random checkpoints of the families in `voice_presets`, in their published formats.

    python -m tools.checkpoints.tiny_voices KIND FOLDER

They hold the tensors that our loader reads. The tests check those against what the makers' classes build.
"""

import base64
import json
import re
import string
import sys
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from omnitriton.families import registry
from omnitriton.families.fish_speech import codec as fish_codec
from omnitriton.families.fish_speech import model as fish_model
from omnitriton.families.ming_tts import code2wav as ming_codec
from omnitriton.families.ming_tts import model as ming_model
from omnitriton.families.ming_tts import reference_audio as ming_clips
from omnitriton.families.omnivoice import code2wav as omnivoice_codec
from omnitriton.families.omnivoice import model as omnivoice_model
from omnitriton.families.omnivoice import prompt as omnivoice_prompt
from omnitriton.families.omnivoice import reference_audio as omnivoice_clips
from omnitriton.families.voxcpm import model as voxcpm_model
from omnitriton.families.voxcpm import vae as voxcpm_vae
from omnitriton.families.voxtral_tts import codec as voxtral_codec
from omnitriton.families.voxtral_tts import model as voxtral_model
from omnitriton.layers.weights import PARAMETRIZED
from omnitriton.loading.tokenizer import stand_in_tokenizer
from omnitriton.loading.weights import MetaWeights
from omnitriton.protocol.settings import Settings
from tools.checkpoints.tiny_cosyvoice3 import write_clip_encoders
from tools.checkpoints.voice_presets import describe

Shapes = dict[str, tuple[int, ...]]

GAINS = {  # by a name's pattern, so that audio is neither faint nor clipped
    r"block\.3\.(conv\.)?(weight_g|parametrizations\.weight\.original0)|conv2\.weight": 0.4,
    r"output_proj.*original0": 0.05,
    r"head\.out\.weight": 1.2,
}
MING_TOKENS = (
    "<|im_start|> <|im_end|> <|vision_start|> <|vision_pad|> <|vision_end|> <|endoftext|> <audio> <audioPatch>"
)
BAILING_TOKENS = "<role> </role> <spk> </spk>"
TEKKEN_TOKENS = {0: "<unk>", 1: "<s>", 2: "</s>", 11: "<pad>", 24: "[AUDIO]", 25: "[BEGIN_AUDIO]"}
TEKKEN_TOKENS |= {35: "[REPEAT_AUDIO_TEXT]", 36: "[NEXT_AUDIO_TEXT]"}
VOICE_LENGTH = 9


def read_shapes(folder: Path) -> dict[str, Shapes]:
    """What the loader reads of each file, under the names on disk."""
    family: Any = registry.load(Settings(str(folder)))
    config = family.config
    main = MetaWeights(torch.float32)
    codec = MetaWeights(torch.float32)
    match family.capabilities.family:
        case "voxcpm" | "voxcpm2":
            voxcpm_model.TalkerModel(main, config)
            voxcpm_vae.VaeDecoder(codec, config.audio_vae_config, 1)
            voxcpm_vae.VaeEncoder(codec, config)
            return {
                "model.safetensors" if config.is_second else "pytorch_model.bin": main.saved_shapes,
                "audiovae.pth": codec.saved_shapes,
            }
        case "ming_tts":
            ming_model.TalkerModel(main, config)
            ming_codec.VaeDecoder(main, config.audio_tokenizer_config, 1)
            ming_clips.VaeEncoder(main, config.audio_tokenizer_config)
            return {"model.safetensors": main.saved_shapes}
        case "omnivoice":
            omnivoice_model.MaskedModel(main, config)
            omnivoice_codec.DacDecoder(codec, family.codec_config, config.num_audio_codebook)
            omnivoice_clips.ReferenceEncoder(codec, family.codec_config, config.num_audio_codebook)
            return {"model.safetensors": main.saved_shapes, "audio_tokenizer/model.safetensors": codec.saved_shapes}
        case "fish_speech":
            fish_model.TalkerModel(main, config)
            fish_codec.Code2Wav(codec, config, 1)
            fish_codec.ClipEncoder(codec, config)
            return {
                "model.safetensors": main.saved_shapes,
                "codec.pth": {_as_fish_saves(name): shape for name, shape in codec.saved_shapes.items()},
            }
        case _:
            voxtral_model.TalkerModel(main, config)
            voxtral_codec.Code2Wav(main, config.multimodal, 1)
            return {"consolidated.safetensors": main.saved_shapes}


def _as_fish_saves(name: str) -> str:
    """Its convolutions have torch's newer weight normalisation, and its quantiser the older."""
    stem, _, leaf = name.rpartition(".")
    return f"{stem}.{PARAMETRIZED.get(leaf, leaf)}" if stem.endswith(".conv") else name


def voice_tensor(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    normal = torch.from_numpy(
        np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape).astype(np.float32)
    )
    gain = next((gain for pattern, gain in GAINS.items() if re.search(pattern, name)), 1)
    if shape[0] == 1 and re.search(r"(weight_g|original0|conv2\.weight)$", name):  # a decoder's last convolution
        gain = 0.07
    if re.search(r"(alpha|weight_g|original0|scale_embed\.weight)$", name) or (len(shape) == 1 and "bias" not in name):
        return (1 + 0.1 * normal) * gain
    if len(shape) == 1 or "bias_embed" in name:
        return 0.05 * normal
    if re.search(r"embed_tokens|embedding|codebook\.|special_token|cls_embed|word_embedder", name):
        return normal * (0.3 if name.startswith("text_model") else 1)  # that table is also a head
    return normal * gain / float(np.sqrt(normal[0].numel()))


def _write_voxcpm_tokenizer(folder: Path) -> None:
    """SentencePiece's kind, with one Chinese word."""
    words = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<unused{at}>" for at in range(3, 105)),
        *(f"<0x{byte:02X}>" for byte in range(256)),
    ]
    words += ["\u2581", *string.ascii_letters, "你", "好", "你好", "\u2581你好"]
    merges = [("你", "好"), ("\u2581", "你好")]
    tokenizer = Tokenizer(models.BPE({word: at for at, word in enumerate(words)}, merges, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    own_class = {"tokenizer_class": "VoxCPM2Tokenizer", "auto_map": {"AutoTokenizer": ["own.VoxCPM2Tokenizer", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(own_class))


def write_byte_tokenizer(folder: Path, specials: list[str]) -> None:
    """Its special tokens have the ids from 300 on."""
    tokenizer = stand_in_tokenizer(400, {text: 300 + at for at, text in enumerate(specials)})
    tokenizer.add_tokens(specials, special_tokens=True)
    tokenizer.save_pretrained(folder)


def _write_voxtral_files(folder: Path) -> None:
    params = json.loads((folder / "params.json").read_text())
    voices = params["multimodal"]["audio_tokenizer_args"]["voice"]
    (folder / "voice_embedding").mkdir()
    for name in voices:
        torch.save(
            voice_tensor(f"{name} embedding", (VOICE_LENGTH, params["dim"])), folder / f"voice_embedding/{name}.pt"
        )
    words = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" the"]
    vocabulary = [
        {"rank": at, "token_bytes": base64.b64encode(word).decode(), "token_str": None} for at, word in enumerate(words)
    ]
    specials = [
        {"rank": at, "token_str": TEKKEN_TOKENS.get(at, f"<SPECIAL_{at}>"), "is_control": True} for at in range(100)
    ]
    config = {"pattern": r" ?\p{L}+|\s+|.", "version": "v7", "num_vocab_tokens": len(words)}
    config |= {"default_vocab_size": len(words) + len(specials), "default_num_special_tokens": len(specials)}
    audio = {"sampling_rate": 24_000, "frame_rate": 12.5, "voice_num_audio_tokens": dict.fromkeys(voices, VOICE_LENGTH)}
    audio["audio_encoding_config"] = {"num_mel_bins": 128, "hop_length": 160, "window_size": 400}
    tekken = {"config": config, "vocab": vocabulary, "special_tokens": specials, "audio": audio}
    (folder / "tekken.json").write_text(json.dumps(tekken))


def write(folder: Path, kind: str) -> Path:
    for file, shapes in read_shapes(describe(folder, kind, tiny=True)).items():
        tensors = {name: voice_tensor(name, shape) for name, shape in shapes.items()}
        if file.endswith(".safetensors"):
            save_file(tensors, folder / file, {"format": "pt"})
        else:
            torch.save({"state_dict": tensors} if file == "audiovae.pth" else tensors, folder / file)
    match kind:
        case "voxcpm" | "voxcpm2":
            _write_voxcpm_tokenizer(folder)
        case "ming" | "ming_moe":
            write_byte_tokenizer(folder, f"{MING_TOKENS} {BAILING_TOKENS}".split())
            write_clip_encoders(folder, ("campplus.onnx",))
        case "omnivoice":
            write_byte_tokenizer(folder, omnivoice_prompt.MARKERS)
        case "fish":
            write_byte_tokenizer(folder, ["<|im_start|>", "<|im_end|>", "<|voice|>"])
        case "voxtral":
            _write_voxtral_files(folder)
    return folder


if __name__ == "__main__":
    write(Path(sys.argv[2]), sys.argv[1])
