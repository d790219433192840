"""The requests on which VoxCPM, Ming, OmniVoice, Fish Speech and Voxtral are compared with their references."""

import hashlib
import json
import re

import numpy as np
import torch

from omnitriton.engine.generation import pack_sampling
from omnitriton.kernels.operands import SamplerColumn
from omnitriton.ops.noise import normal_noise
from omnitriton.protocol.parameters import Sampling
from tests.support import files

SEED = 3
STRIDE = 23  # of the samples that are kept
TEXT = "Well, the tide was out."
TRANSCRIPT = "So it began."
RATES = {"voxcpm2": 48_000, "voxcpm": 16_000, "ming": 44_100, "ming_moe": 44_100, "fish": 44_100}  # others' are 24 kHz
CLIP_RATES = RATES | {"voxcpm2": 16_000}


def forced(frames):
    return {"min_tokens": frames, "max_tokens": frames}


# `ref_audio` is a clip's loudness. Lengths are in frames of 80 ms.
CASES = {
    "voxcpm2": {
        "plain": {"text": TEXT},
        "designed": {"text": "你好 the 你好.", "instructions": "An old man (tired)", "talker": forced(24)},
        "imitated": {"text": TEXT, "ref_audio": 1, "talker": forced(12)},
        "continued": {"text": TEXT, "ref_audio": 1, "ref_text": TRANSCRIPT, "talker": forced(12)},
    },
    "voxcpm": {
        "plain": {"text": TEXT},
        "continued": {"text": TEXT, "ref_audio": 1, "ref_text": TRANSCRIPT, "talker": forced(12)},
    },
    "ming": {
        "plain": {"text": TEXT},
        "styled": {"text": TEXT, "instructions": "slow and warm", "talker": forced(40)},
        "imitated": {"text": TEXT, "ref_audio": 1, "instructions": '{"emotion": "高兴"}', "talker": forced(20)},
        "continued": {"text": TEXT, "ref_audio": 1, "ref_text": TRANSCRIPT, "talker": forced(20)},
    },
    "ming_moe": {"continued": {"text": TEXT, "ref_audio": 1, "ref_text": TRANSCRIPT, "talker": forced(20)}},
    "omnivoice": {
        "plain": {"text": TEXT},
        "designed": {"text": "你好 [laughter] the end.", "instructions": "Female, low pitch", "language": "Chinese"},
        "continued": {"text": TEXT, "ref_audio": 0.2, "ref_text": TRANSCRIPT},
    },
    "fish": {
        "plain": {"text": TEXT, "talker": {"max_tokens": 60}},
        "greedy": {"text": TEXT, "talker": {"max_tokens": 20, "temperature": 0}, "predictor": {"temperature": 0}},
        "continued": {"text": TEXT, "ref_audio": 1, "ref_text": TRANSCRIPT, "talker": {"max_tokens": 20}},
    },
    "voxtral": {
        "plain": {"text": TEXT, "talker": {"max_tokens": 45}},
        "chosen": {"text": TEXT, "voice": "casual_male", "talker": {"max_tokens": 45}},
    },
}


def clip(kind, loudness):
    """At the rate that the family's encoder takes. It does not fill whole frames."""
    rate = CLIP_RATES.get(kind, 24_000)
    tone = files.chirp(1.37, rate, pitch=170)
    return loudness * (tone + np.random.RandomState(0).normal(0, 0.1, len(tone)).astype(np.float32)), rate


def request(kind, case):
    """As a client sends it."""
    given = CASES[kind][case] | {"seed": SEED, "sample_rate": RATES.get(kind, 24_000), "trim_silence": False}
    return given | ({"ref_audio": files.wav(*clip(kind, given["ref_audio"]))} if "ref_audio" in given else {})


def flow_noise(step, count):
    """What the talker's flow starts from in that step of a first passage."""
    row = pack_sampling(Sampling(temperature=1), SEED, "predictor 0")
    row[SamplerColumn.STEP] = step
    return normal_noise(torch.from_numpy(row)[None], count)


def kept(samples):
    return (np.clip(samples, -1, 1) * 32767).round().astype(np.int16)[::STRIDE]


def account(built, read):
    """Of the tensors that the makers' classes have `built`: a digest of those that we `read`, and the others' names."""
    unread = sorted({re.sub(r"\.\d+\.", ".N.", name) for name in built if name not in read})
    return {"digest": digest({name: shape for name, shape in built.items() if name in read}), "unread": unread}


def digest(shapes):
    listed = sorted((name, list(shape)) for name, shape in shapes.items())
    return hashlib.sha256(json.dumps(listed).encode()).hexdigest()[:16]
