"""CAM++, which gives a clip's speaker embedding, and the ONNX graphs that such encoders are published as."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from transformers.audio_utils import mel_filter_bank, window_function

from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.lazy import lazy

onnxruntime = lazy("onnxruntime")

RATE = 16_000

Graph = Callable[..., np.ndarray]


class CamPlus:
    """Owns an ONNX session, which is always on the CPU. Several threads may call it at once."""

    def __init__(self, checkpoint: Checkpoint, file: str, width: int) -> None:
        """A dummy checkpoint's stand-in gives `width` numbers, which differ from clip to clip."""
        self._filters = mel_filter_bank(257, 80, 20, RATE / 2, RATE, None, "kaldi", triangularize_in_mel_space=True)
        self._graph: Graph = lambda bank: np.resize(bank.std(1), width)
        if not checkpoint.dummy:
            self._graph = open_graph(*checkpoint.files(file))

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """Of samples at `RATE`."""
        return self._graph(self._filter_bank(samples)[None]).ravel()

    def _filter_bank(self, samples: np.ndarray) -> np.ndarray:
        """Kaldi's, less its mean. All frames at once, since a loop over them would hold the talker's interpreter."""
        frames = np.lib.stride_tricks.sliding_window_view(samples, 400)[::160].astype(np.float64)
        frames -= frames.mean(1, keepdims=True)
        frames -= 0.97 * np.concatenate([frames[:, :1], frames[:, :-1]], 1)
        spectrum = np.fft.rfft(frames * window_function(400, "povey", periodic=False), 512)
        energies = np.abs(spectrum) ** 2 @ self._filters
        bank = np.log(energies.clip(min=np.finfo(np.float32).eps)).astype(np.float32)
        return bank - bank.mean(0)


def open_graph(path: Path) -> Graph:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # it would take cores from the stages
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:  # its errors have no common base
        raise SetupError(f"{path} cannot be read: {error}") from None
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]
