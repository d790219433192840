"""The last step of every picture or video: pixels become files, and go to the front."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from omnitriton.media.writers import mp4, png
from omnitriton.protocol.messages import Files, VaeRequest
from omnitriton.stages.arrays import to_tensor
from omnitriton.stages.context import StageContext
from omnitriton.stages.diffusion.serial_worker import SerialWorker
from omnitriton.stages.worker import Port


def finite(samples: Tensor, what: str) -> Tensor:
    """As bytes, NaN would pass for black or for silence."""
    if not torch.stack(samples.aminmax()).isfinite().all():
        causes = "its weights may be damaged, or overflow in this dtype or at these parameters"
        raise FloatingPointError(f"the model gave NaN or infinity for the {what}: {causes}")
    return samples


def to_pixels(decoded: Tensor, what: str = "image") -> np.ndarray:
    """[height, width, 3] bytes, from a VAE's [3, height, width] between -1 and 1."""
    levels = (finite(decoded, what).float() * 127.5 + 127.5).clamp(0, 255)
    return levels.round().byte().permute(1, 2, 0).contiguous().cpu().numpy()


def send_images(port: Port, images: Iterable[np.ndarray]) -> None:
    """Ends the stream with these pictures, each [height, width, 3] bytes."""
    port.reply(Files("image", [png(pixels) for pixels in images]))
    port.finish()


class DecodingWorker(SerialWorker):
    """The vae stage for pictures. `decode` takes one's latents, such as the `sample` that warms it up, to pixels."""

    takes = VaeRequest

    def __init__(self, context: StageContext, decode: Callable[[Tensor], np.ndarray], sample: Tensor) -> None:
        super().__init__(context)
        self._decode = decode
        self.warm_up(lambda: decode(sample))

    def work(self, port: Port, opening: VaeRequest) -> None:
        send_images(port, [self._decode(latents) for latents in to_tensor(opening.samples) if not port.closed])


class FileWorker(SerialWorker):
    """The vae stage of a pipeline that has decoded its own latents."""

    takes = VaeRequest

    def work(self, port: Port, opening: VaeRequest) -> None:
        pixels = to_tensor(opening.samples).numpy()
        given = opening.parameters
        if "image" in self.capabilities.fronts:
            return send_images(port, pixels)
        sound = to_tensor(opening.sound).numpy() if opening.sound else None
        port.reply(Files("video", [mp4(pixels, given.fps or 1, given.lossless, sound, opening.sound_rate)]))
        port.finish()
