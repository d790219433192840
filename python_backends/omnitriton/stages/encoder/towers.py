"""What a multimodal thinker gives the encoder stage."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from omnitriton.layers.weights import Weights
from omnitriton.loading.memory import GIB, MemoryNeed
from omnitriton.loading.weights import MetaWeights
from omnitriton.ops.device import Device
from omnitriton.stages.encoder.audio_tower import AudioEncoder
from omnitriton.stages.encoder.vision_tower import VisionEncoder

ACTIVATIONS = GIB * 3 // 2  # the graphs' scratch memory, a frame of 13 megapixels, and one of 4 beside it


class Towers:
    """Its encoders, and how a video's positions are numbered. `config` is the thinker's."""

    audio: AudioEncoder
    vision: VisionEncoder
    config: Any
    pairs_markers = False  # see `Media.paired`

    def times(self, exact: Tensor) -> Tensor:
        """The rotary times of a video's patches."""
        return exact

    def order(self, video_times: Tensor, audio_times: Tensor) -> Tensor:
        """From the times of a video's patches and of its sound, their order in the prompt."""
        raise NotImplementedError


def towers_need(build: Callable[[Weights], Towers], device: Device) -> MemoryNeed:
    meta_weights = MetaWeights(device.dtype)
    build(meta_weights)
    return MemoryNeed(meta_weights.size + ACTIVATIONS * device.dtype.itemsize // 2)
