"""What talkers that clone share: whom a request names, and a thread that reads and encodes clips."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, Generic, TypeVar

import msgspec
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.audio_utils import mel_filter_bank

from omnitriton import media
from omnitriton.errors import RequestError
from omnitriton.families.talker import Casting, Utterance
from omnitriton.families.voice_book import VoiceBook
from omnitriton.layers.device import Device
from omnitriton.messages import Speech
from omnitriton.topology import SAMPLE_RATE
from omnitriton.voice_store import Clip, VoiceStore

CACHED = 256  # clips

Embedding = list[Annotated[float, msgspec.Meta(ge=-1e4, le=1e4)]]
R = TypeVar("R")


def named_voice(speech: Speech, voices: VoiceBook) -> tuple[str, bool]:
    """The voice's name, or none if the request brings its own; and whether there is a clip to clone."""
    if speech.ref_text and not speech.ref_audio:
        raise RequestError("ref_text", "it is the transcript of ref_audio, which is missing")
    if speech.ref_audio and speech.speaker_embedding:
        raise RequestError("speaker_embedding", "send either this or ref_audio, not both")
    if speech.ref_audio or speech.speaker_embedding:  # which wins over a name sent beside it
        return "", bool(speech.ref_audio)
    voice = voices.resolve(speech.voice)
    return voice, voice not in voices.presets


def read_embedding(text: str, width: int) -> Tensor:
    try:
        numbers = msgspec.json.decode(text, type=Embedding)
    except msgspec.DecodeError as error:
        raise RequestError("speaker_embedding", f"expected a JSON list of numbers: {error}") from None
    if len(numbers) != width:
        raise RequestError("speaker_embedding", f"expected {width} numbers, not {len(numbers)}")
    return torch.tensor(numbers)


class LogMel:
    """HiFi-GAN's spectrogram, [frames, mels]."""

    def __init__(self, fft: int, hop: int, mels: int, highest: float = SAMPLE_RATE / 2) -> None:
        filters = mel_filter_bank(fft // 2 + 1, mels, 0, highest, SAMPLE_RATE, "slaney", "slaney")
        self._fft, self._hop, self._filters = fft, hop, torch.from_numpy(filters).float()

    def __call__(self, samples: Tensor) -> Tensor:
        padded, window = (
            F.pad(samples[None], ((self._fft - self._hop) // 2,) * 2, "reflect"),
            torch.hann_window(self._fft),
        )
        spectrum = torch.stft(padded[0], self._fft, self._hop, window=window, center=False, return_complex=True)
        return ((spectrum.abs().square() + 1e-9).sqrt().T @ self._filters).clamp(min=1e-5).log()


class ClipLane(Generic[R]):
    """A second thread, so that no stream's step waits for a clip.

    Encodings are cached by the clip's content, so a replaced voice is never mistaken for the old.
    """

    def __init__(self, encode: Callable[[Tensor], R], store: VoiceStore, device: Device) -> None:
        self._encode, self._store, self.encoded = torch.no_grad()(encode), store, 0
        self._cache: OrderedDict[bytes, R] = OrderedDict()
        self._thread = ThreadPoolExecutor(1, "clips", device.step_aside)
        self._thread.submit(self._encode, torch.rand(2 * SAMPLE_RATE)).result()

    def cast(self, utterance: Utterance, speech: Speech, voice: str, casting: Callable[[R, str], Casting]) -> None:
        """Lets the utterance begin, once `casting` has had its clip's encoding and transcript."""

        def work() -> None:
            if not utterance.port.closed:
                with utterance.port.guard():
                    clip = self._read(speech, voice)
                    utterance.port.defer(partial(utterance.cast, casting(self._look_up(clip.samples), clip.text or "")))

        self._thread.submit(work)

    def _read(self, speech: Speech, voice: str) -> Clip:
        if speech.ref_audio:
            return Clip(media.read_reference(speech.ref_audio), speech.ref_text)
        return self._store.load(voice)

    def _look_up(self, samples: bytes) -> R:
        if (key := hashlib.sha256(samples).digest()) not in self._cache:
            self._cache[key] = self._encode(torch.from_numpy(np.frombuffer(samples, "<f4").copy()))
            self.encoded += 1
        self._cache.move_to_end(key)
        if len(self._cache) > CACHED:
            self._cache.popitem(last=False)
        return self._cache[key]
