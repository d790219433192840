"""A reference clip to its codes, its speaker's embedding and its spectrogram, through the checkpoint's ONNX graphs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soxr
import torch
from torch import Tensor
from transformers import WhisperFeatureExtractor
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

from omnitriton.errors import SetupError
from omnitriton.families.checkpoint import Checkpoint
from omnitriton.families.clips import LogMel
from omnitriton.families.cosyvoice3.config import CLIP_ENCODERS, Config
from omnitriton.topology import SAMPLE_RATE

RATE = 16_000
LONGEST = 30  # seconds that the speech tokenizer takes

Graph = Callable[..., np.ndarray]


class Reference(NamedTuple):
    embedding: Tensor
    codes: list[int]
    mel: Tensor  # two frames for each code


class Cloner:
    """Always on the CPU."""

    def __init__(self, checkpoint: Checkpoint, config: Config) -> None:
        own = config.feat_extractor
        self._mel = LogMel(own.n_fft, own.hop_size, own.num_mels, own.fmax or SAMPLE_RATE / 2)
        self._whisper = WhisperFeatureExtractor(feature_size=128)
        self._filters = mel_filter_bank(257, 80, 20, RATE / 2, RATE, None, "kaldi", triangularize_in_mel_space=True)
        graphs = _stand_ins(config) if checkpoint.dummy else map(_open_graph, checkpoint.files(*CLIP_ENCODERS))
        self._tokenize, self._embed = graphs

    def __call__(self, samples: Tensor) -> Reference:
        samples = samples[: LONGEST * SAMPLE_RATE]
        slower, mel = soxr.resample(samples.numpy(), SAMPLE_RATE, RATE), self._mel(samples)
        heard = self._whisper(slower, sampling_rate=RATE, padding="longest", return_tensors="np")["input_features"]
        codes = self._tokenize(heard, np.array([heard.shape[2]], np.int32)).ravel().tolist()[: len(mel) // 2]
        embedding = self._embed(self._filter_bank(slower)[None]).ravel()
        return Reference(torch.from_numpy(embedding), codes, mel[: 2 * len(codes)])

    def _filter_bank(self, samples: np.ndarray) -> np.ndarray:
        """Kaldi's, less its mean."""
        window, floor = window_function(400, "povey", periodic=False), float(np.finfo(np.float32).eps)
        options: dict[str, Any] = {"center": False, "preemphasis": 0.97, "remove_dc_offset": True, "log_mel": "log"}
        bank = spectrogram(samples, window, 400, 160, 512, 2.0, mel_filters=self._filters, mel_floor=floor, **options).T
        return bank - bank.mean(0)


def _open_graph(path: Path) -> Graph:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # it would take cores from the stages
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:  # its errors have no common base
        raise SetupError(f"{path} cannot be read: {error}") from None
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]


def _stand_ins(config: Config) -> tuple[Graph, Graph]:
    """For `--load-format dummy`: outputs of the right sizes, which differ from clip to clip."""
    return (
        lambda heard, _: (np.abs(heard[0, :, ::4]).sum(0) * 1000).astype(int) % config.flow.vocab_size,
        lambda bank: np.resize(bank.std(1), config.flow.spk_embed_dim),
    )
