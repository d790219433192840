"""Drives the makers' qwen-tts package, on its own transformers: see `.venv/qwen-tts` in the Makefile.

python -m tools.checkpoints.tiny_tts write FOLDER    writes a tiny checkpoint of each kind, in the published format
python -m tools.checkpoints.tiny_tts speak FOLDER    runs FOLDER/cases.json greedily, and saves each result beside it
"""

import json
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import safetensors.torch
import soundfile
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from tools.checkpoints import tts_presets
from tools.checkpoints.random_weights import randomise

for unused in ("sox", "torchaudio", "torchaudio.compliance", "torchaudio.compliance.kaldi"):  # by its 25 Hz code only
    sys.modules[unused] = mock.MagicMock(__spec__=mock.MagicMock())

from qwen_tts import Qwen3TTSModel, core  # noqa: E402
from qwen_tts.core import models  # noqa: E402

KINDS = {
    "custom_voice": "generate_custom_voice",
    "voice_design": "generate_voice_design",
    "base": "generate_voice_clone",
}
SPECIALS = {"<|endoftext|>": 151643, "<|im_start|>": 151644, "<|im_end|>": 151645}


def write_tokenizer(folder: Path) -> None:
    """Bytes, and the merges that make the two roles single tokens, in the files that the real checkpoints have."""
    merges = [(word[:at], word[at]) for word in ("assistant", "user") for at in range(1, len(word))]
    pieces = [*sorted(ByteLevel.alphabet()), *map("".join, merges)]
    vocabulary = {piece: at for at, piece in enumerate(pieces)} | {"user": 872, "assistant": 77091} | SPECIALS
    added = {at: {"content": token, "special": True, "normalized": False} for token, at in SPECIALS.items()}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{left} {right}\n" for left, right in merges))
    described = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(described))


def write(root: Path) -> None:
    codec = core.Qwen3TTSTokenizerV2Model(core.Qwen3TTSTokenizerV2Config(**tts_presets.tiny_codec()))
    randomise(codec)
    for kind in KINDS:
        config = tts_presets.qwen3_tts(kind, tiny=True)
        folder = root / kind
        model = models.Qwen3TTSForConditionalGeneration(models.Qwen3TTSConfig(**config))
        randomise(model)
        codec.save_pretrained(folder / "speech_tokenizer")
        transformers.EncodecFeatureExtractor().save_pretrained(folder / "speech_tokenizer")
        safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "generation_config.json").write_text("{}")
        write_tokenizer(folder)


def speak(checkpoint: str, frames: int, **arguments: Any) -> dict[str, np.ndarray]:
    tts = Qwen3TTSModel.from_pretrained(checkpoint, dtype=torch.float32)
    result = {}
    if "ref_audio" in arguments:
        arguments["ref_audio"] = soundfile.read(arguments["ref_audio"], dtype="float32")
        result["embedding"] = tts.model.extract_speaker_embedding(*arguments["ref_audio"]).numpy()
    tokenizer = tts.model.speech_tokenizer
    generate = getattr(tts, KINDS[tts.model.tts_model_type])
    with mock.patch.object(tokenizer, "decode", wraps=tokenizer.decode) as decode:
        (audio,), _ = generate(**arguments, do_sample=False, subtalker_dosample=False, max_new_tokens=frames + 1)
    return result | {"codes": decode.call_args.args[0][0]["audio_codes"].numpy(), "audio": audio * 32767}


if __name__ == "__main__":
    action = sys.argv[1]
    place = Path(sys.argv[2])
    transformers.logging.set_verbosity_error()
    if action == "write":
        write(place)
    else:
        for name, case in json.loads((place / "cases.json").read_text()).items():
            np.savez(place / f"{name}.npz", **speak(**case))
