"""A reference clip to its codes, its speaker's embedding and its spectrogram, through the checkpoint's ONNX graphs."""

from typing import NamedTuple

import numpy as np
import soxr
import torch
from torch import Tensor
from transformers import WhisperFeatureExtractor

from omnitriton.families.cosyvoice3.config import CLIP_ENCODERS, Config
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.topology import SAMPLE_RATE
from omnitriton.stages.side_threads import SideThreads
from omnitriton.stages.talker.speaker_encoder import RATE, CamPlus, Graph, open_graph
from omnitriton.stages.talker.spectrogram import LogMel

LONGEST = 30  # seconds that the speech tokenizer takes
THREADS = 4  # clips in a batch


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
        tokenizer_file, speaker_file = CLIP_ENCODERS
        self._tokenize = _stand_in(config) if checkpoint.dummy else open_graph(*checkpoint.files(tokenizer_file))
        self._embed = CamPlus(checkpoint, speaker_file, config.flow.spk_embed_dim)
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
        embedding = self._embed(slower)
        return Reference(torch.from_numpy(embedding), codes, mel[: 2 * len(codes)])


def _stand_in(config: Config) -> Graph:
    """For `--load-format dummy`: as many codes as there would be, which differ from clip to clip."""
    return lambda features, _: (np.abs(features[0, :, ::4]).sum(0) * 1000).astype(int) % config.flow.vocab_size
