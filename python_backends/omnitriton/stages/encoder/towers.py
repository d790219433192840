"""What a multimodal thinker gives the encoder stage."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from omnitriton.layers.weights import Weights
from omnitriton.loading.memory import GIB, MemoryNeed
from omnitriton.loading.weights import MetaWeights
from omnitriton.ops.device import Device
from omnitriton.protocol.settings import Settings
from omnitriton.stages.encoder.audio_tower import AudioEncoder, AudioTower
from omnitriton.stages.encoder.vision_tower import VisionEncoder
from omnitriton.stages.encoder.whole_clip_tower import WholeClipEncoder, WholeClipTower

# In 16 bits:
SCRATCH = GIB * 5 // 8  # of the graphs, and a frame of 4 megapixels beside the largest
PER_TOKEN = 70 << 10  # of a picture
LARGEST_PICTURE = 13_000  # tokens


class Towers:
    """Its encoders, and how a video's positions are numbered. `config` is the thinker's."""

    audio: AudioEncoder | WholeClipEncoder | None = None
    vision: VisionEncoder
    config: Any
    pairs_markers = False  # see `Media.paired`

    def audio_tower(self) -> AudioTower | WholeClipTower | None:
        if isinstance(self.audio, WholeClipEncoder):
            return WholeClipTower(self.audio)
        return AudioTower(self.audio) if self.audio else None

    def times(self, seconds: Tensor) -> Tensor:
        """The rotary times of a video's frames."""
        return seconds * self.config.position_id_per_seconds

    def order(self, video_times: Tensor, audio_times: Tensor) -> Tensor:
        """From the times of a video's patches and of its sound, their order in the prompt."""
        raise NotImplementedError


def towers_need(build: Callable[[Weights], Towers], settings: Settings, device: Device) -> MemoryNeed:
    """No picture is encoded that is longer than the thinker's context."""
    activations = SCRATCH + PER_TOKEN * min(LARGEST_PICTURE, settings.of("thinker").max_model_len)
    meta_weights = MetaWeights(device.dtype)
    build(meta_weights)
    return MemoryNeed(meta_weights.size, working=activations * device.dtype.itemsize // 2)
