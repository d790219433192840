"""A reference clip to what the talker needs of it, through transformers' ECAPA-TDNN and Mimi."""

import hashlib
import re
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import MimiConfig, MimiModel
from transformers.audio_utils import mel_filter_bank
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import ECAPA_TimeDelayNet

from omnitriton.families.qwen3_tts.config import CodecConfig, Config, SpeakerEncoder
from omnitriton.layers.weights import Weights
from omnitriton.topology import SAMPLE_RATE

FFT, HOP = 1024, 256
CACHED = 256  # clips


class Reference(NamedTuple):
    embedding: Tensor  # [width], on the host
    codes: list[list[int]]


class Cloner:
    """For one thread. Results are cached by the clip's content, so a replaced voice is never mistaken for the old."""

    def __init__(self, weights: Weights, codec_weights: Weights, config: Config, codec: CodecConfig) -> None:
        self._device, self._groups = weights.device, config.talker_config.num_code_groups
        speaker = config.speaker_encoder_config or SpeakerEncoder()
        # The makers' package lets the clip encoder attend to the whole clip, whatever window its config names.
        mimi = MimiConfig(**codec.encoder_config | {"sliding_window": 1 << 20})
        with self._device.place:
            self._speaker: Any = ECAPA_TimeDelayNet(speaker).to(self._device.dtype).eval()
            self._mimi: Any = MimiModel._from_config(mimi, dtype=self._device.dtype).eval()
        (weights / "speaker_encoder").fill(self._speaker)
        (codec_weights / "encoder").fill(self._mimi, _saved_name)
        filters = mel_filter_bank(FFT // 2 + 1, speaker.mel_dim, 0, SAMPLE_RATE / 2, SAMPLE_RATE, "slaney", "slaney")
        self._filters = torch.from_numpy(filters.T).float()
        self._cache: OrderedDict[bytes, Reference] = OrderedDict()
        self.encoded = 0

    def __call__(self, samples: bytes) -> Reference:
        if (key := hashlib.sha256(samples).digest()) not in self._cache:
            self._cache[key] = self._encode(torch.from_numpy(np.frombuffer(samples, "<f4").copy()))
            self.encoded += 1
        self._cache.move_to_end(key)
        if len(self._cache) > CACHED:
            self._cache.popitem(last=False)
        return self._cache[key]

    @torch.no_grad()
    def _encode(self, samples: Tensor) -> Reference:
        on_device = self._device.place, self._device.dtype
        padded = F.pad(samples[None], ((FFT - HOP) // 2,) * 2, "reflect")
        spectrum = torch.stft(padded, FFT, HOP, window=torch.hann_window(FFT), center=False, return_complex=True)
        mel = (self._filters @ (spectrum.abs().square() + 1e-9).sqrt()).clamp(min=1e-5).log()
        codes = self._mimi.encode(samples[None, None].to(*on_device), num_quantizers=self._groups, return_dict=True)
        return Reference(self._speaker(mel.mT.to(*on_device))[0].cpu(), codes.audio_codes[0].T.tolist())


def _saved_name(name: str) -> str | None:
    """Newer releases of transformers nest Mimi's modules. The checkpoint has no decoding half."""
    flat = re.sub(r"^encoder\.(?=encoder_|downsample)", "", name).replace("encoder_seanet", "encoder")
    return None if flat.startswith(("decoder", "upsample")) else flat
