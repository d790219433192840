"""DreamID-Omni's published shape, and a tiny checkpoint laid out as its makers download it.

python -m tools.checkpoints.tiny_dreamid FOLDER
"""

import json
import string
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from omnitriton.families.dreamid import MMAUDIO, WAN, config
from omnitriton.families.dreamid.audio_vae import MelDecoder, VoiceEncoder
from omnitriton.families.dreamid.text_encoder import TextEncoder
from omnitriton.families.dreamid.transformer import Transformer
from omnitriton.families.dreamid.vae import Vocoder
from omnitriton.families.dreamid.video_vae import FaceEncoder, VideoDecoder
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.weights import MetaWeights
from tools.checkpoints.random_weights import lasting_tensor

TINY = {
    "dit": {"dim": 64, "ffn_dim": 96, "num_heads": 2, "num_layers": 2},
    "text_encoder": {"vocab_size": 128, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 4, "num_layers": 2},
    **{"video_encoder_width": 12, "video_decoder_width": 8, "audio_vae_width": 16},
    "vocoder": {
        **{"upsample_initial_channel": 32, "upsample_rates": [8, 8, 4], "upsample_kernel_sizes": [16, 16, 8]},
        **{"resblock_kernel_sizes": [3, 7], "resblock_dilation_sizes": [[1, 3, 5]] * 2},
    },
}
LOADS = {
    config.DIT_FILES[-1]: [Transformer],
    f"{Path(WAN).name}/{config.TEXT_ENCODER_FILE}": [TextEncoder],
    f"{Path(WAN).name}/{config.VIDEO_VAE_FILE}": [FaceEncoder, VideoDecoder],
    f"{Path(MMAUDIO).name}/{config.AUDIO_VAE_FILE}": [VoiceEncoder, MelDecoder],
    f"{Path(MMAUDIO).name}/{config.VOCODER_FILE}": [Vocoder],
}


def describe(folder: Path, tiny: bool = False) -> Path:
    """All that `--load-format dummy` needs."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / config.SIZES_FILE).write_text(json.dumps(TINY if tiny else {}))
    return folder


def tensors_read(folder: Path) -> dict[str, dict[str, tuple[int, ...]]]:
    """Of each file, by all the stages together."""
    sizes = Checkpoint(str(folder)).config(config.Config, config.SIZES_FILE)
    read = {}
    for file, loads in LOADS.items():
        weights = MetaWeights(torch.float32)
        for load in loads:
            load(weights, sizes)
        read[file] = weights.saved_shapes
    return read


def _tensor(name: str, shape: tuple[int, ...]) -> Tensor:
    if name.endswith(("gamma", "data_std", "weight_g", "learnable_gain")):
        gain = 0.1 if name.startswith("conv_post") else 0.5 if name.startswith("resblocks") else 1
        return (gain * lasting_tensor(f"{name}.weight", (torch.Size(shape).numel(),))).view(shape).float()
    return lasting_tensor(name, shape).float() * (0.5 if name == "decoder.head.2.weight" else 1)


def _write_tokenizer(folder: Path) -> None:
    specials = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    pieces = [*specials.values(), "\u2581", *string.ascii_letters, *string.digits, *string.punctuation]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **specials).save_pretrained(folder)


def write(folder: Path) -> Path:
    for file, shapes in tensors_read(describe(folder, tiny=True)).items():
        tensors = {name: _tensor(name, shape) for name, shape in shapes.items()}
        path = folder / file
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".safetensors":
            save_file(tensors, path)
        else:
            torch.save({"generator": tensors} if file.endswith(config.VOCODER_FILE) else tensors, path)
    _write_tokenizer(folder / Path(WAN).name / config.TOKENIZER_FOLDER)
    return folder


if __name__ == "__main__":
    write(Path(sys.argv[1]))
