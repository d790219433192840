"""HiFi-GAN's log-mel spectrogram: of one clip on the CPU, and of a padded batch on the device."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.audio_utils import mel_filter_bank

from omnitriton.protocol.topology import SAMPLE_RATE


def reflect(positions: Tensor, lengths: Tensor) -> Tensor:
    """[count, positions]: what each position reads, in a sequence of each length that is mirrored at both ends."""
    last = lengths[:, None] - 1
    return (last - (last - positions.abs()).abs()).clamp(min=0)


class LogMel:
    """Samples to [frames, mels]."""

    def __init__(
        self, fft: int, hop: int, mels: int, highest: float = SAMPLE_RATE / 2, rate: int = SAMPLE_RATE
    ) -> None:
        self._fft = fft
        self._hop = hop
        self._window = torch.hann_window(fft)
        self._filters = _filters(fft, mels, highest, rate)

    def __call__(self, samples: Tensor) -> Tensor:
        margin = (self._fft - self._hop) // 2
        padded = F.pad(samples[None], (margin, margin), "reflect")[0]
        spectrum = torch.stft(padded, self._fft, self._hop, window=self._window, center=False, return_complex=True)
        return _log_mel(spectrum.abs().square().T, self._filters)


class BatchedLogMel:
    """As `LogMel`, for float32 [count, samples]. The transform is a matrix product, which any graph can capture.

    A clip's own frames are the first `length // hop`.
    """

    def __init__(self, fft: int, hop: int, mels: int, place: torch.device) -> None:
        self.hop = hop
        self._fft = fft
        self._filters = _filters(fft, mels, SAMPLE_RATE / 2).to(place)
        basis = torch.fft.rfft(torch.hann_window(fft, dtype=torch.float64).diag())
        self._basis = torch.cat([basis.real, basis.imag], 1).float().to(place)

    def __call__(self, samples: Tensor, lengths: Tensor) -> Tensor:
        margin = (self._fft - self.hop) // 2
        positions = torch.arange(-margin, samples.shape[1] + margin, device=samples.device)
        padded = samples.gather(1, reflect(positions, lengths))
        frames = padded.unfold(1, self._fft, self.hop).contiguous()
        real, imaginary = (frames @ self._basis).square_().chunk(2, -1)
        return _log_mel(real + imaginary, self._filters)


def _filters(fft: int, mels: int, highest: float, rate: int = SAMPLE_RATE) -> Tensor:
    return torch.from_numpy(mel_filter_bank(fft // 2 + 1, mels, 0, highest, rate, "slaney", "slaney")).float()


def _log_mel(power: Tensor, filters: Tensor) -> Tensor:
    return ((power + 1e-9).sqrt() @ filters).clamp(min=1e-5).log()
