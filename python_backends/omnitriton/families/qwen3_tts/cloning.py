"""A reference clip to what the talker needs of it, through transformers' ECAPA-TDNN and Mimi."""

import re
from typing import Any, NamedTuple

from torch import Tensor
from transformers import MimiConfig, MimiModel
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import ECAPA_TimeDelayNet

from omnitriton.families.clips import LogMel
from omnitriton.families.qwen3_tts.config import CodecConfig, Config, SpeakerEncoder
from omnitriton.layers.weights import Weights

FFT, HOP = 1024, 256


class Reference(NamedTuple):
    embedding: Tensor  # [width], on the host
    codes: list[list[int]]


class Cloner:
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
        self._mel = LogMel(FFT, HOP, speaker.mel_dim)

    def __call__(self, samples: Tensor) -> Reference:
        on_device, mel = (self._device.place, self._device.dtype), self._mel(samples)[None]
        codes = self._mimi.encode(samples[None, None].to(*on_device), num_quantizers=self._groups, return_dict=True)
        return Reference(self._speaker(mel.to(*on_device))[0].cpu(), codes.audio_codes[0].T.tolist())


def _saved_name(name: str) -> str | None:
    """Newer releases of transformers nest Mimi's modules. The checkpoint has no decoding half."""
    flat = re.sub(r"^encoder\.(?=encoder_|downsample)", "", name).replace("encoder_seanet", "encoder")
    return None if flat.startswith(("decoder", "upsample")) else flat
