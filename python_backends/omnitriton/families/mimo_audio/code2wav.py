"""MiMo-Audio's code2wav stage. Each step decodes the next window of several streams."""

from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from omnitriton.engine.window_runner import WindowRunner
from omnitriton.families.mimo_audio.audio_decoder import AudioDecoder
from omnitriton.families.mimo_audio.config import TokenizerConfig
from omnitriton.families.mimo_audio.windows import CHUNK, FIRST_ENDS, LONGEST_WINDOW, Window, next_window
from omnitriton.protocol.messages import Array, Body, Close, Code2WavRequest, Silence
from omnitriton.stages.code2wav.worker import Code2WavJob, Code2WavWorker, read_codes
from omnitriton.stages.worker import Port

LENGTHS = [*FIRST_ENDS, FIRST_ENDS[-1] + CHUNK, LONGEST_WINDOW]
MOST_FRAMES = 4 * LONGEST_WINDOW  # in one call


class WindowDecoder(Code2WavWorker["_WindowJob"]):
    """Owns the decoder's graphs. The stage's engine thread runs it, for the listeners who will run dry first."""

    def __init__(self, decoder: AudioDecoder, config: TokenizerConfig) -> None:
        super().__init__()
        self.config = config
        self._device = decoder.device
        blank = self._device.zeros(1, len(config.codebook_size), dtype=torch.int32)
        self._runner = WindowRunner(self._device, decoder, (blank,), LENGTHS, MOST_FRAMES)
        self._steps = 0

    def new_job(self, port: Port, opening: Code2WavRequest) -> "_WindowJob":
        return _WindowJob(self, port, opening)

    def step(self) -> bool:
        jobs = sorted(self.jobs, key=lambda job: job.output.playback.rank)
        if not (due := [(job, window) for job in jobs if (window := job.window())]):
            return False
        batch = [due[at] for at in self._runner.choose([window.end - window.start for _, window in due])]
        self._device.activate()
        self._steps += 1
        decoded = self._runner([(self._device.upload(job.codes(window)),) for job, window in batch])
        for (job, window), samples in zip(batch, decoded, strict=True):
            played = samples[window.played].flatten().cpu().numpy()
            with job.port.guard():
                job.play(window, played)
        return True

    def counters(self) -> dict[str, int]:
        return {"running": len(self.jobs), "steps": self._steps}


@dataclass
class _Utterance:
    codes: np.ndarray
    ended: bool = False
    decoded: int = 0  # the end of its latest window


class _WindowJob(Code2WavJob):
    """Owns a stream's unplayed utterances, on the engine thread. Any `Silence` ends one, even of no seconds."""

    def __init__(self, worker: WindowDecoder, port: Port, opening: Code2WavRequest) -> None:
        super().__init__(worker, port, opening, worker.config.sampling_rate)
        self._config = worker.config
        self._utterances: deque[_Utterance] = deque()
        self._frames = 0

    @property
    def length(self) -> int:
        return self._frames * self._config.frame_samples

    @property
    def drained(self) -> bool:
        return not self._utterances

    def feed(self, body: Body) -> None:
        if isinstance(body, Silence | Close) and self._utterances:
            self._utterances[-1].ended = True
        super().feed(body)

    def add_frames(self, frames: Array) -> None:
        codes = read_codes(frames, self._config.codebook_size)
        self._frames += len(codes)
        if self._utterances and not (last := self._utterances[-1]).ended:
            last.codes = np.concatenate([last.codes, codes])
        elif len(codes):
            self._utterances.append(_Utterance(codes))

    def window(self) -> Window | None:
        if not self._utterances:
            return None
        first = self._utterances[0]
        return next_window(first.decoded, len(first.codes), first.ended)

    def codes(self, window: Window) -> Tensor:
        return torch.from_numpy(self._utterances[0].codes[window.start : window.end].astype(np.int32))

    def play(self, window: Window, samples: np.ndarray) -> None:
        self._utterances[0].decoded = window.end
        if window.played.stop is None:
            self._utterances.popleft()
        self.output.send_floats(samples)
        self.finish_if_done()
