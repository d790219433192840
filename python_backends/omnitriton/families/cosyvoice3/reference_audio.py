"""A reference clip to its codes, its speaker's embedding and its spectrogram, through the checkpoint's ONNX graphs."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soxr
import torch
from torch import Tensor
from transformers import WhisperFeatureExtractor
from transformers.audio_utils import mel_filter_bank, window_function

from omnitriton.families.cosyvoice3.config import CLIP_ENCODERS, Config
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.lazy import lazy
from omnitriton.protocol.topology import SAMPLE_RATE
from omnitriton.stages.side_threads import SideThreads
from omnitriton.stages.talker.spectrogram import LogMel

onnxruntime = lazy("onnxruntime")

RATE = 16_000
LONGEST = 30  # seconds that the speech tokenizer takes
THREADS = 4  # clips in a batch

Graph = Callable[..., np.ndarray]


class Reference(NamedTuple):
    embedding: Tensor
    codes: list[int]
    mel: Tensor  # two frames for each code

    @property
    def nbytes(self) -> int:
        return self.embedding.nbytes + self.mel.nbytes + 40 * len(self.codes)  # an int, and its place in the list


class ReferenceEncoder:
    """Owns the two ONNX sessions, which are always on the CPU. The clip encoder thread calls it.

    A batch's clips run side by side, each on a thread of its own. They are not padded into one call, since the
    published graphs have no length mask that we could verify.
    """

    def __init__(self, checkpoint: Checkpoint, config: Config) -> None:
        own = config.feat_extractor
        self._mel = LogMel(own.n_fft, own.hop_size, own.num_mels, own.fmax or SAMPLE_RATE / 2)
        self._whisper = WhisperFeatureExtractor(feature_size=128)
        self._filters = mel_filter_bank(257, 80, 20, RATE / 2, RATE, None, "kaldi", triangularize_in_mel_space=True)
        graphs = _stand_ins(config) if checkpoint.dummy else map(_open_graph, checkpoint.files(*CLIP_ENCODERS))
        self._tokenize, self._embed = graphs
        self._threads = SideThreads("clip-onnx", THREADS)

    def choose(self, lengths: list[int]) -> list[int]:
        return list(range(min(len(lengths), THREADS)))

    def encode(self, clips: list[np.ndarray]) -> list[Reference]:
        return list(self._threads.map(self._encode, clips))

    def _encode(self, clip: np.ndarray) -> Reference:
        samples = clip[: LONGEST * SAMPLE_RATE].copy()
        slower = soxr.resample(samples, SAMPLE_RATE, RATE)
        mel = self._mel(torch.from_numpy(samples))
        features = self._whisper(slower, sampling_rate=RATE, padding="longest", return_tensors="np")["input_features"]
        codes = self._tokenize(features, np.array([features.shape[2]], np.int32)).ravel().tolist()[: len(mel) // 2]
        embedding = self._embed(self._filter_bank(slower)[None]).ravel()
        return Reference(torch.from_numpy(embedding), codes, mel[: 2 * len(codes)])

    def _filter_bank(self, samples: np.ndarray) -> np.ndarray:
        """Kaldi's, less its mean. All frames at once, since a loop over them would hold the talker's interpreter."""
        frames = np.lib.stride_tricks.sliding_window_view(samples, 400)[::160].astype(np.float64)
        frames -= frames.mean(1, keepdims=True)
        frames -= 0.97 * np.concatenate([frames[:, :1], frames[:, :-1]], 1)
        spectrum = np.fft.rfft(frames * window_function(400, "povey", periodic=False), 512)
        energies = np.abs(spectrum) ** 2 @ self._filters
        bank = np.log(energies.clip(min=np.finfo(np.float32).eps)).astype(np.float32)
        return bank - bank.mean(0)


def _open_graph(path: Path) -> Graph:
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
        lambda features, _: (np.abs(features[0, :, ::4]).sum(0) * 1000).astype(int) % config.flow.vocab_size,
        lambda bank: np.resize(bank.std(1), config.flow.spk_embed_dim),
    )
