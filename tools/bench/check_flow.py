"""On a GPU: what a flow-matching decoder loses by streaming, and by its fast path, against one pass in float32."""

from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from omnitriton.families import registry
from omnitriton.ops.device import Device
from omnitriton.ops.plain import PlainOps
from omnitriton.protocol.messages import Array, Close, Code2WavRequest, Frames
from omnitriton.protocol.settings import Settings
from omnitriton.stages.code2wav.flow_matching import FlowCodecWorker
from tools.local_chain import LocalChain

CODES = 300
LEAST_DECIBELS = 40  # of the fast path's samples against plain float32's


def decode(worker: FlowCodecWorker, streams: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """The first stream's spectrogram and samples. The others have other codes, and share its calls."""
    chain = LocalChain({"code2wav": worker})
    draw = np.random.default_rng(0)
    traces = []
    mels = []
    for _ in range(streams):
        stream, trace = chain.start(Code2WavRequest(), "code2wav")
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
    settings = Settings(str(checkpoint), load_format="dummy")
    family = registry.load(settings)
    fast = decode(worker := registry.build_worker("code2wav", settings), streams=4)
    torch.backends.cudnn.enabled = False  # for exact float32 it takes 20 GB of workspace
    with mock.patch.object(Device, "open", return_value=Device(worker.codec.device.place, torch.float32, PlainOps())):
        streamed = decode(worker := registry.build_worker("code2wav", settings))
    worker.codec.chunking = worker.codec.chunking._replace(first=CODES, largest=CODES)
    whole = decode(FlowCodecWorker(worker.codec, family.capabilities))
    for name, ours, exact in (("streamed against one pass", streamed, whole), ("fast against plain", fast, streamed)):
        mel, audio = map(decibels, ours, exact)
        figures = f"spectrogram {mel:.1f} dB, samples {audio:.1f} dB (RMS {exact[1].std():.0f})"
        print(f"{family.capabilities.family}, {name}: {figures}", flush=True)
    if decibels(fast[1], streamed[1]) < LEAST_DECIBELS:
        raise SystemExit(f"the fast path's samples are less than {LEAST_DECIBELS} dB from float32's")
