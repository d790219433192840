"""On a GPU, at the published shapes: the encoder stage's fast path, and plain bf16 PyTorch, against plain float32."""

import gc
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import soundfile
import torch
from PIL import Image
from torch import Tensor

from omnitriton.families import registry
from omnitriton.loading.weights import RandomWeights
from omnitriton.ops.device import Device
from omnitriton.ops.fused import FusedOps
from omnitriton.ops.plain import PlainOps
from omnitriton.protocol.messages import Attachment, Chat, Failed, Prompt, Transcription, Turn
from omnitriton.protocol.parameters import Parameters, TranscriptionParameters
from omnitriton.protocol.settings import Settings
from omnitriton.stages.arrays import to_tensor
from tools.checkpoints import presets, tiny_qwen2_5_omni
from tools.local_chain import LocalChain

SECONDS = (3.3, 7.9, 70)
SIZES = ((300, 200), (1024, 768), (1700, 1200))
WORST = 1.25  # times the error of plain bf16


def check(folder: Path, place: str = "cuda:0", tiny: bool = False) -> None:
    torch.backends.cudnn.allow_tf32 = False
    exact = Device(torch.device(place), torch.float32, PlainOps())
    plain = replace(exact, dtype=torch.bfloat16)
    fused = replace(plain, ops=FusedOps()) if exact.is_cuda else plain
    fast = replace(fused, graphs=exact.is_cuda, queues=True)
    presets.qwen3_omni(tiny).save_pretrained(folder / "qwen3-omni")
    tiny_qwen2_5_omni.config("tiny" if tiny else "7B").save_pretrained(folder / "qwen2.5-omni")
    worse = []
    for name in ("qwen3-omni", "qwen2.5-omni"):
        worse.append(_compare(name, *(_vectors(folder / name, device) for device in (fast, plain, exact))))
    settings = _cascade(folder, tiny)
    texts, logits = zip(*(_transcribe(settings, device) for device in (fused, plain, exact)), strict=True)
    worse.append(_compare("Whisper's first logits", *logits))
    same = sum(map(str.__eq__, _transcribe(settings, fast)[0], texts[0]))
    print(f"Whisper from graphs of several steps = eager: {same} of {len(texts[0])}, {len(set(texts[0]))} distinct")
    if any(worse) or same < len(texts[0]):
        raise SystemExit("the fast path differs")


def _compare(name: str, fast: list[Tensor], plain: list[Tensor], exact: list[Tensor]) -> bool:
    """Whether the fast path is clearly the worse for any input."""
    ours, theirs = (
        [float((a - b).norm() / b.norm()) for a, b in zip(own, exact, strict=True)] for own in (fast, plain)
    )
    each = ", ".join(f"{a:.4f} ({b:.4f})" for a, b in zip(ours, theirs, strict=True))
    print(f"{name}: fast {np.mean(ours):.4f}, plain bf16 {np.mean(theirs):.4f}; by input {each}", flush=True)
    return not all(a <= WORST * b for a, b in zip(ours, theirs, strict=True))


@contextmanager
def _encoder(settings: Settings, device: Device) -> Iterator[LocalChain]:
    """Every device gets the same weights."""
    gc.collect()
    source = partial(RandomWeights._read, RandomWeights(replace(device, dtype=torch.bfloat16)))
    with (
        mock.patch.object(Device, "open", return_value=replace(device)),
        mock.patch.object(RandomWeights, "_read", lambda _, *wanted: source(*wanted).to(device.dtype)),
    ):
        yield LocalChain({"encoder": registry.build_worker("encoder", settings)})


def _sound(seconds: float) -> Attachment:
    times = np.arange(int(seconds * 16_000)) / 16_000
    samples = np.sin(times**2 * seconds * 90) * np.sin(times * 5) + np.random.default_rng(0).normal(0, 0.01, len(times))
    soundfile.write(file := io.BytesIO(), samples / 2, 16_000, format="WAV")
    return Attachment("audio", file.getvalue(), "audio")


def _picture(size: tuple[int, int]) -> Attachment:
    coarse = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
    Image.fromarray(coarse).resize(size).save(file := io.BytesIO(), "JPEG")
    return Attachment("image", file.getvalue(), "image")


def _vectors(checkpoint: Path, device: Device) -> list[Tensor]:
    files: list[Any] = [*map(_sound, SECONDS), *map(_picture, SIZES)]
    with _encoder(
        Settings(str(checkpoint), load_format="dummy", spoken_system_prompt="none", max_cache_tokens=32_768), device
    ) as chain:
        _, trace = chain.start(Chat([Turn("user", files)], "messages", Parameters()))
        while not trace.sent:
            chain.turn()
    if failures := trace.bodies(Failed, "front"):
        raise SystemExit(failures[0].message)
    return [to_tensor(run.vectors).float() for run in trace.bodies(Prompt, "thinker")[0].media]


def _cascade(folder: Path, tiny: bool) -> Settings:
    """With a head of its own, since a random Whisper whose head is its embeddings only repeats its input."""
    config = presets.write_whisper(folder / "whisper", tiny) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": False}))
    chat = presets.write_qwen3(folder / "chat", tiny=True)
    speech = presets.write_tts(folder / "speech", tiny=True)
    return Settings(str(chat), str(speech), transcriber=str(config.parent), load_format="dummy", max_num_seqs=4)


def _transcribe(settings: Settings, device: Device) -> tuple[list[str], list[Tensor]]:
    """Each recording's text, and without graphs its first logits."""
    texts = []
    first_logits = []
    seen = []
    parameters = TranscriptionParameters(max_tokens=40, vad_filter=False)
    sample = device.ops.sample

    def watched(logits: Tensor, *others: Any) -> None:
        seen.append(logits[0].clone())
        sample(logits, *others)

    with _encoder(settings, device) as chain, mock.patch.object(device.ops, "sample", watched):
        for seconds in (1.7, 5, 11, 29):
            seen.clear()
            texts.append(chain.run(Transcription(_sound(seconds), parameters, "en"))[0].text)
            first_logits += seen[:1]
    return texts, first_logits
