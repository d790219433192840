"""Sound and pictures to a thinker's vectors, through transformers' own processors and encoders."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from omnitriton.layers.weights import Weights
from omnitriton.media import Video

RATE = 16_000


class Piece(NamedTuple):
    """A sound or a picture, measured but not yet encoded, so that a prompt that is too long costs little."""

    tokens: list[int]  # placeholders
    offsets: Tensor  # [positions, 3]
    encode: Callable[[], Tensor]  # gives [positions, depth, width]


class Towers:
    """`config` is the thinker's."""

    kinds: ClassVar[tuple[Any, Any]]  # transformers' audio and vision encoders
    pairs_markers = False  # see `Media.paired`

    def __init__(self, weights: Weights, config: Any, processor: Any) -> None:
        self.config, self.processor, self.device = config, processor, weights.device
        self._audio = _load(weights / "thinker.audio_tower", self.kinds[0], config.audio_config)
        self._vision = _load(weights / "thinker.visual", self.kinds[1], config.vision_config)

    def spectrogram(self, samples: np.ndarray) -> tuple[Tensor, int]:
        """[mels, frames], and how many positions they make."""
        raise NotImplementedError

    def times(self, exact: Tensor) -> Tensor:
        """The rotary times of a video's patches."""
        return exact

    def order(self, seen: Tensor, heard: Tensor) -> Tensor:
        """From the times of a video's patches and of its sound, their order in the prompt."""
        raise NotImplementedError

    def sound(self, samples: np.ndarray) -> Piece:
        padded = np.pad(samples, (0, max(0, RATE // 10 - len(samples))))  # the spectrogram needs a few windows
        (features, count), place = self.spectrogram(padded), self.device.place

        def encode() -> Tensor:
            length = torch.tensor([features.shape[1]], device=place)
            return self._audio(features.to(place, self._audio.dtype), feature_lens=length).last_hidden_state[:, None]

        return Piece([self.config.audio_token_id] * count, torch.arange(count).float()[:, None].expand(-1, 3), encode)

    def picture(self, image: Any) -> Piece:
        inputs = self.processor(text=self.processor.image_token, images=[image], return_tensors="pt")
        return self._patches(self.config.image_token_id, inputs["pixel_values"], inputs["image_grid_thw"], 1.0)

    def video(self, video: Video) -> Piece:
        inputs = self.processor(text=self.processor.video_token, videos=[video.frames], return_tensors="pt")
        seconds = self.config.vision_config.temporal_patch_size / video.fps
        return self._patches(
            self.config.video_token_id, inputs["pixel_values_videos"], inputs["video_grid_thw"], seconds
        )

    def interleave(self, video: Piece, sound: Piece) -> Piece:
        offsets, tokens = torch.cat([video.offsets, sound.offsets]), torch.tensor(video.tokens + sound.tokens)
        order = self.order(video.offsets[:, 0], sound.offsets[:, 0])

        def encode() -> Tensor:
            seen, heard = video.encode(), sound.encode()
            return torch.cat([seen, torch.nn.functional.pad(heard, (0, 0, 0, seen.shape[1] - 1))])[order]

        return Piece(tokens[order].tolist(), offsets[order], encode)

    def _patches(self, token: int, pixels: Tensor, grid: Tensor, seconds: float) -> Piece:
        (times, rows, columns), merge = grid[0].tolist(), self.config.vision_config.spatial_merge_size
        offsets = torch.cartesian_prod(
            self.times(torch.arange(times).float() * seconds * self.config.position_id_per_seconds),
            torch.arange(rows // merge).float(),
            torch.arange(columns // merge).float(),
        )

        def encode() -> Tensor:
            place = self.device.place
            out = self._vision(pixels.to(place, self._vision.dtype), grid_thw=grid.to(place))
            return torch.stack([out.pooler_output, *getattr(out, "deepstack_features", ())], 1)

        return Piece([token] * len(offsets), offsets, encode)


def _load(weights: Weights, kind: Any, config: Any) -> Any:
    with weights.device.place:
        tower = kind._from_config(config, dtype=weights.device.dtype, attn_implementation="sdpa").eval()
    weights.fill(tower)
    return tower
