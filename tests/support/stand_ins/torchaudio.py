"""As much as the makers' packages use in the tests. The real one has no build for our torch. It resamples by soxr."""

from types import SimpleNamespace

import soundfile
import soxr
import torch

__version__ = "2.11.0"


def load(path):
    samples, rate = soundfile.read(path, dtype="float32")
    return torch.from_numpy(samples)[None], rate


def _resample(samples, rate, new_rate):
    return torch.from_numpy(soxr.resample(samples.flatten().numpy(), rate, new_rate))[None, None]


functional = SimpleNamespace(resample=_resample)
