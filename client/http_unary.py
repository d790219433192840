"""Speaks a text and transcribes it again, over HTTP with plain tritonclient: python http_unary.py TEXT [HOST:PORT]"""

import sys
from pathlib import Path

import numpy as np
import soundfile
import tritonclient.http as triton


def tensor(name: str, value: bytes) -> triton.InferInput:
    return triton.InferInput(name, [1], "BYTES").set_data_from_numpy(np.array([value], object))


with triton.InferenceServerClient(sys.argv[2] if len(sys.argv) > 2 else "localhost:8000") as client:
    spoken = client.infer("speech_unary", [tensor("text_input", sys.argv[1].encode())])
    soundfile.write("speech.wav", spoken.as_numpy("audio_output"), 24_000)
    heard = client.infer("transcribe_unary", [tensor("audio", Path("speech.wav").read_bytes())])
    print("Saved speech.wav, which says:", heard.as_numpy("text_output")[0].decode())
