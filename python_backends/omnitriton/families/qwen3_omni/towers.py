"""Sound and pictures to the thinker's vectors, through transformers' own processors and encoders."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling

from omnitriton.layers.weights import Weights
from omnitriton.media import Video

RATE = 16_000


class Piece(NamedTuple):
    """A sound or a picture, measured but not yet encoded, so that a prompt that is too long costs little."""

    tokens: list[int]  # placeholders
    offsets: Tensor  # [positions, 3]
    encode: Callable[[], Tensor]  # gives [positions, depth, width]


def build_towers(weights: Weights, config: Any) -> tuple[Any, Any]:
    towers = []
    for name, kind, own in (
        ("audio_tower", modeling.Qwen3OmniMoeAudioEncoder, config.audio_config),
        ("visual", modeling.Qwen3OmniMoeVisionEncoder, config.vision_config),
    ):
        with weights.device.place:
            towers.append(kind._from_config(own, dtype=weights.device.dtype, attn_implementation="sdpa").eval())
        (weights / "thinker" / name).fill(towers[-1])
    return towers[0], towers[1]


class Towers:
    """`config` is the thinker's."""

    def __init__(self, weights: Weights, config: Any, processor: Any) -> None:
        self._config, self._processor, self._place = config, processor, weights.device.place
        self._audio, self._vision = build_towers(weights, config)

    def sound(self, samples: np.ndarray) -> Piece:
        padded = np.pad(samples, (0, max(0, RATE // 10 - len(samples))))  # the spectrogram needs a few windows
        inputs = self._processor(text=self._processor.audio_token, audio=[padded], return_tensors="pt")
        length = inputs["feature_attention_mask"].sum(1)
        features, count = inputs["input_features"][0, :, : int(length)], inputs["input_ids"].shape[1]

        def encode() -> Tensor:
            on_device = features.to(self._place, self._audio.dtype)
            return self._audio(on_device, feature_lens=length.to(self._place)).last_hidden_state[:, None]

        return Piece([self._config.audio_token_id] * count, torch.arange(count).float()[:, None].expand(-1, 3), encode)

    def picture(self, image: Any) -> Piece:
        inputs = self._processor(text=self._processor.image_token, images=[image], return_tensors="pt")
        return self._patches(self._config.image_token_id, inputs["pixel_values"], inputs["image_grid_thw"], 1.0)

    def video(self, video: Video) -> Piece:
        inputs = self._processor(text=self._processor.video_token, videos=[video.frames], return_tensors="pt")
        seconds = self._config.vision_config.temporal_patch_size / video.fps
        return self._patches(
            self._config.video_token_id, inputs["pixel_values_videos"], inputs["video_grid_thw"], seconds
        )

    def _patches(self, token: int, pixels: Tensor, grid: Tensor, seconds: float) -> Piece:
        (times, rows, columns), merge = grid[0].tolist(), self._config.vision_config.spatial_merge_size
        offsets = torch.cartesian_prod(
            torch.arange(times).float() * seconds * self._config.position_id_per_seconds,
            torch.arange(rows // merge).float(),
            torch.arange(columns // merge).float(),
        )

        def encode() -> Tensor:
            out = self._vision(pixels.to(self._place, self._vision.dtype), grid_thw=grid.to(self._place))
            return torch.stack([out.pooler_output, *out.deepstack_features], 1)

        return Piece([token] * len(offsets), offsets, encode)


def interleave(video: Piece, sound: Piece) -> Piece:
    """A video's patches and its sound in order of time, patches first on a tie."""
    offsets, tokens = torch.cat([video.offsets, sound.offsets]), torch.tensor(video.tokens + sound.tokens)
    order = offsets[:, 0].argsort(stable=True)

    def encode() -> Tensor:
        seen, heard = video.encode(), sound.encode()
        return torch.cat([seen, torch.nn.functional.pad(heard, (0, 0, 0, seen.shape[1] - 1))])[order]

    return Piece(tokens[order].tolist(), offsets[order], encode)
