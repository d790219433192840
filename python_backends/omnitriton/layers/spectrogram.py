"""Whisper's log-mel spectrogram, which the Qwen models share, in operations that a graph can hold."""

import numpy as np
import torch
from torch import Tensor
from transformers.audio_utils import mel_filter_bank

RATE = 16_000
FFT = 400
HOP = 160
RANGE = 8.0  # decades below a recording's peak, to which all that is quieter is raised


def span(frames: int) -> int:
    """The samples that this many frames cover."""
    return (frames - 1) * HOP + FFT


def centred(samples: np.ndarray, frames: int) -> np.ndarray:
    """With its ends mirrored, so that frame n is centred on sample n * HOP, and then zeros up to `frames`."""
    half = FFT // 2
    padded = np.zeros(max(span(frames), len(samples) + FFT), np.float32)
    padded[:half] = samples[half:0:-1]
    padded[half : half + len(samples)] = samples
    padded[half + len(samples) : len(samples) + FFT] = samples[-2 : -half - 2 : -1]
    return padded[: span(frames)]


class LogMel:
    def __init__(self, mels: int, place: torch.device) -> None:
        angles = torch.outer(torch.arange(FFT), torch.arange(FFT // 2 + 1)).double() * (2 * torch.pi / FFT)
        window = torch.hann_window(FFT, dtype=torch.float64)[:, None]
        self._basis = (torch.cat([angles.cos(), angles.sin()], 1) * window).to(place, torch.float32)
        filters = torch.from_numpy(mel_filter_bank(FFT // 2 + 1, mels, 0, RATE / 2, RATE, "slaney", "slaney"))
        self._filters = filters.repeat(2, 1).to(place, torch.float32)  # it sums the squares of both parts too

    def __call__(self, samples: Tensor) -> Tensor:
        """From [rows, span(frames)], the logarithms of the bands' powers: [rows, frames, mels]."""
        parts = samples.unfold(1, FFT, HOP).contiguous() @ self._basis
        return (parts.square_() @ self._filters).clamp_(min=1e-10).log10_()


def normalised(logs: Tensor, peaks: Tensor) -> Tensor:
    """`peaks` has the highest value in each row's whole recording."""
    return (torch.maximum(logs, peaks[:, None, None] - RANGE) + 4) / 4
