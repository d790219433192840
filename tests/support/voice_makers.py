"""Runs the makers' packages voxcpm and omnivoice, with our noise in place of theirs.

It is a process of its own, which `voice_fixtures.makers` gives a folder with a tiny checkpoint of each kind.
"""

import itertools
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import soundfile
import torch
from omnivoice.models import omnivoice
from omnivoice.utils.duration import RuleDurationEstimator
from omnivoice.utils.lang_map import LANG_NAME_TO_ID
from transformers import AutoConfig
from voxcpm import VoxCPM
from voxcpm.model import voxcpm, voxcpm2

from omnitriton.engine.generation import stream_seed
from omnitriton.ops.noise import uniform_noise
from tests.support.voices import CASES, SEED, account, clip, flow_noise, kept
from tools.checkpoints.tiny_voices import read_shapes
from tools.checkpoints.voice_presets import describe

KINDS = ("voxcpm2", "voxcpm", "omnivoice")
TEXTS = [
    "Hello, world. It's 1984!",
    "नमस्ते दुनिया",
    "مَرْحَبًا بِالْعَالَم",
    "Chào thế giới",
    "你好。コーヒーです",
    "안녕 Привет สวัสดี שלום 🌍",
]


def shapes_of(module):
    return {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}


def voxcpm_speech(folder, kind):
    pipeline = VoxCPM(str(folder), enable_denoiser=False, optimize=False, device="cpu")
    solver = pipeline.tts_model.feat_decoder
    patch = pipeline.tts_model.patch_size
    patches = []
    solver.register_forward_hook(lambda module, inputs, output: patches.append(output[0].T))
    for case, given in CASES[kind].items():
        options = {"retry_badcase": False}
        if frames := given.get("talker", {}).get("max_tokens"):
            options |= dict.fromkeys(("min_len", "max_len"), frames * 2 // patch)
        if "ref_audio" in given:
            soundfile.write(path := str(folder / "clip.wav"), *clip(kind, given["ref_audio"]), "FLOAT")
            options |= {"reference_wav_path": path} if kind == "voxcpm2" else {}
            options |= {"prompt_wav_path": path, "prompt_text": given["ref_text"]} if "ref_text" in given else {}
        style = "(An old man tired)" if "instructions" in given else ""  # as the makers' demo writes it
        patches.clear()
        with mock.patch(
            "torch.randn", lambda shape, **_: flow_noise(len(patches), shape[1] * patch).view(1, patch, -1).mT
        ):
            audio = pipeline.generate(style + given["text"], **options)
        yield case, torch.cat(patches), audio


def voxcpm_tensors(folder, kind):
    module, model, vae = (
        (voxcpm2, voxcpm2.VoxCPM2Model, voxcpm2.AudioVAEV2)
        if kind == "voxcpm2"
        else (voxcpm, voxcpm.VoxCPMModel, voxcpm.AudioVAE)
    )
    config = module.VoxCPMConfig.model_validate_json((folder / "config.json").read_text())
    with torch.device("meta"), mock.patch.object(module.MiniCPMModel, "setup_cache"):
        built = shapes_of(model(config, SimpleNamespace(vocab={}), vae(), device="cpu"))
    return {name.removeprefix("audio_vae."): shape for name, shape in built.items()}


def omnivoice_speech(folder, kind):
    model = omnivoice.OmniVoice.from_pretrained(str(folder))
    model.codebook_layer_offsets = torch.arange(8) * model.config.audio_vocab_size  # which a published folder holds
    calls = []
    model.register_forward_hook(lambda *_: calls.append(None))

    def our_noise(like):
        _, groups, frames = like.shape
        seed = torch.tensor(stream_seed(SEED, "order 0"))
        return uniform_noise(seed, torch.tensor(len(calls) - 1), torch.arange(frames * groups).view(-1, groups)).T[None]

    for case, given in CASES[kind].items():
        options = {"preprocess_prompt": False, "postprocess_output": False, "pad_duration": 0}
        options |= {"instruct": given.get("instructions"), "language": given.get("language")}
        if "ref_audio" in given:
            options |= {"ref_audio": clip(kind, given["ref_audio"]), "ref_text": given["ref_text"]}
        calls.clear()
        decode = mock.patch.object(model.audio_tokenizer, "decode", wraps=model.audio_tokenizer.decode)
        with mock.patch("torch.rand_like", our_noise), decode as decoded:
            [audio] = model.generate(given["text"], **options)
        yield case, decoded.call_args.args[0][0].T, audio


def omnivoice_tensors(folder, kind):
    with torch.device("meta"):
        model = omnivoice.OmniVoice(AutoConfig.from_pretrained(folder))
        codec = omnivoice.HiggsAudioV2TokenizerModel(AutoConfig.from_pretrained(folder / "audio_tokenizer"))
    return shapes_of(model) | shapes_of(codec)


def omnivoice_text_rules():
    estimate = RuleDurationEstimator().estimate_duration
    durations = [
        [text, example, int(estimate(text, example, 90))] for text, example in itertools.permutations(TEXTS, 2)
    ]
    return {"durations": durations, "languages": LANG_NAME_TO_ID}


def main(root):
    arrays = {}
    facts = {"omnivoice rules": omnivoice_text_rules()}
    for kind in KINDS:
        speech, tensors = (
            (omnivoice_speech, omnivoice_tensors) if kind == "omnivoice" else (voxcpm_speech, voxcpm_tensors)
        )
        for case, frames, audio in speech(root / kind, kind):
            arrays |= {f"{kind} {case} frames": frames.numpy(), f"{kind} {case} audio": kept(audio)}
        published = describe(root / f"published {kind}", kind)
        facts[kind] = account(
            tensors(published, kind), {name for file in read_shapes(published).values() for name in file}
        )
    np.savez(root / "makers.npz", **arrays)
    (root / "makers.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
