"""On a GPU: what a flow-matching decoder loses by streaming, and by its fast path, against one pass in float32."""

from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from omnitriton import families
from omnitriton.families.flowing import FlowWorker
from omnitriton.layers.device import Device
from omnitriton.layers.plain import PlainOps
from omnitriton.messages import Array, Close, Decoding, Frames
from omnitriton.settings import Settings
from tools.local import LocalChain

CODES = 300


def decode(worker: FlowWorker, streams: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """The first stream's spectrogram and samples. The others have other codes, and share its calls."""
    chain, draw, traces, mels = LocalChain({"code2wav": worker}), np.random.default_rng(0), [], []
    for _ in range(streams):
        stream, trace = chain.start(Decoding(), "code2wav")
        codes = draw.integers(worker.codec.codebook, size=(CODES, 1), dtype=np.int16)
        for body in (Frames(Array("int16", codes.shape, codes.tobytes())), Close()):
            chain.send(stream, "code2wav", body)
        traces.append(trace)
    with mock.patch.object(worker, "step", return_value=False):
        chain.turn()
    features = (voice := worker.jobs[0].voice).features

    def watched(mel: torch.Tensor, position: int, played: slice) -> Any:
        mels.append(mel[played].cpu().numpy())
        return features(mel, position, played)

    with mock.patch.object(voice, "features", watched):
        chain.settle()
    return np.concatenate(mels), traces[0].audio.astype(np.float32)


def decibels(ours: np.ndarray, exact: np.ndarray) -> float:
    """The signal over the error."""
    return float(20 * np.log10(exact.std() / (ours - exact).std()))


def against_one_pass(checkpoint: Path) -> None:
    family = families.load(Settings(str(checkpoint), load_format="dummy"))
    fast = decode(worker := family.worker("code2wav"), streams=4)
    torch.backends.cudnn.enabled = False  # for exact float32 it takes 20 GB of workspace
    with mock.patch.object(Device, "open", return_value=Device(worker.codec.device.place, torch.float32, PlainOps())):
        streamed = decode(worker := family.worker("code2wav"))
    worker.codec.chunking = worker.codec.chunking._replace(first=CODES, largest=CODES)
    whole = decode(FlowWorker(worker.codec))
    for name, ours, exact in (("streamed against one pass", streamed, whole), ("fast against plain", fast, streamed)):
        mel, audio = map(decibels, ours, exact)
        figures = f"spectrogram {mel:.1f} dB, samples {audio:.1f} dB (RMS {exact[1].std():.0f})"
        print(f"{family.capabilities.family}, {name}: {figures}", flush=True)
