"""Qwen3-Omni's encoder stage."""

import numpy as np
import torch
from torch import Tensor
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling

from omnitriton.families.family import Family
from omnitriton.families.loading import open_weights, read_config
from omnitriton.families.media_encoder import MediaEncoder
from omnitriton.families.qwen3_omni.processor import PROCESSORS
from omnitriton.families.towers import Towers
from omnitriton.worker import Worker


class OmniTowers(Towers):
    kinds = modeling.Qwen3OmniMoeAudioEncoder, modeling.Qwen3OmniMoeVisionEncoder

    def spectrogram(self, samples: np.ndarray) -> tuple[Tensor, int]:
        inputs = self.processor(text=self.processor.audio_token, audio=[samples], return_tensors="pt")
        length = int(inputs["feature_attention_mask"].sum())
        return inputs["input_features"][0, :, :length], inputs["input_ids"].shape[1]

    def order(self, seen: Tensor, heard: Tensor) -> Tensor:
        """In order of time, patches first on a tie."""
        return torch.cat([seen, heard]).argsort(stable=True)


def encoder(family: Family) -> Worker:
    config, weights = read_config(family.checkpoint), open_weights(family.checkpoint, family.settings)
    return MediaEncoder(family, OmniTowers(weights, config.thinker_config, PROCESSORS.read(family.checkpoint, config)))
