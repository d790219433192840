"""Takes the silence off the start of a stream's samples."""

import numpy as np

QUIET = 0.005  # of full scale: -46 dB
LEAD_IN = 0.03  # seconds that are kept before the first louder sample, for a soft consonant
LONGEST = 0.8  # seconds. Past that it is a quiet voice, and the talker would misjudge the listener's lead


class LeadingSilence:
    """Owns the latest quiet samples, until the speech starts. The chunk that it starts in is never held back."""

    def __init__(self, sample_rate: int) -> None:
        self._lead_in = round(LEAD_IN * sample_rate)
        self._remaining = round(LONGEST * sample_rate)
        self._held: np.ndarray | None = None
        self._started = False

    def trim(self, samples: np.ndarray) -> np.ndarray:
        """int16 samples, or float32 ones from -1 to 1."""
        if self._started:
            return samples
        level = QUIET * (32767 if samples.dtype == np.int16 else 1)
        loud = np.flatnonzero((samples > level) | (samples < -level))
        onset = min(int(loud[0]) if len(loud) else len(samples), self._remaining)
        self._remaining -= onset
        self._started = onset < len(samples)
        quiet = samples[:onset] if self._held is None else np.concatenate([self._held, samples[:onset]])
        self._held = quiet[-self._lead_in :]
        return np.concatenate([self._held, samples[onset:]]) if self._started else samples[:0]
