"""The requests for which MiMo-Audio's makers' code was recorded."""

import numpy as np

from tests.support import files

RATE = 24_000
SEED = 3
STRIDE = 97  # of the samples that are kept
REPLY_TOKENS = 12
TEXT = "Well, the tide was out."


def sound(seconds, pitch):
    tone = files.chirp(seconds, RATE, pitch / seconds)
    return tone + np.random.RandomState(pitch).normal(0, 0.1, len(tone)).astype(np.float32)


QUESTION = sound(1.37, 170)  # none of these fills whole patches
VOICE = sound(2.11, 400)
TALK = sound(61.3, 90)  # two segments

# Turns, the user's first. A turn is its parts.
WRITTEN = {
    "text": [["tell a tale"], [" a fox"], ["and then"]],
    "asked": [[QUESTION, "what can you hear"]],
    "heard": [[QUESTION], [" a fox"], [VOICE]],
    "long": [[TALK, "sum it up"]],
}
# Lengths are in frames of 80 ms.
SPEECH = {
    "plain": {"text": TEXT, "talker": {"max_tokens": 60}},
    "chinese": {"text": "你好 OK.", "talker": {"max_tokens": 20}},
    "styled": {"text": TEXT, "instructions": "slow and warm", "talker": {"max_tokens": 20}},
    "cloned": {"text": TEXT, "instructions": "sad", "ref_audio": VOICE, "talker": {"max_tokens": 20}},
    "greedy": {"text": TEXT, "talker": {"max_tokens": 200, "temperature": 0}, "predictor": {"temperature": 0}},
}
SPOKEN = {
    "answered": {"talker": {"max_tokens": 60}},
    "in a voice": {"system": "be wry", "voice": VOICE, "talker": {"max_tokens": 60}},
}
