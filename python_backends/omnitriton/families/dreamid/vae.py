"""The last stage: latents to frames and to sound, and those to one file."""

import torch
from torch import Tensor

from omnitriton.families.dreamid import DreamID, config
from omnitriton.families.dreamid.audio_vae import MelDecoder
from omnitriton.families.dreamid.video_vae import VideoDecoder
from omnitriton.layers.bigvgan import BigVGAN
from omnitriton.layers.weights import WeightNormed, Weights
from omnitriton.media.writers import mp4
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Files, VaeRequest
from omnitriton.stages.arrays import to_tensor
from omnitriton.stages.context import StageContext
from omnitriton.stages.diffusion.output import finite
from omnitriton.stages.diffusion.serial_worker import SerialWorker
from omnitriton.stages.worker import Port


class Vocoder(BigVGAN):
    def __init__(self, weights: Weights, shapes: config.Config) -> None:
        super().__init__(WeightNormed(weights), shapes.vocoder, torch.float32)
        self._bias = weights.take("conv_post.bias", 1)

    def samples(self, mel: Tensor) -> Tensor:
        """From [1, mels, frames] to [1, samples]."""
        return (self(mel, torch.tensor([mel.shape[2]], device=mel.device))[0] + self._bias).tanh()


class FilmWorker(SerialWorker):
    """Owns the three decoders. The stage's side thread runs it."""

    takes = VaeRequest

    def __init__(self, context: StageContext[DreamID], video: VideoDecoder, mel: MelDecoder, vocoder: Vocoder) -> None:
        super().__init__(context)
        self._video = video
        self._mel = mel
        self._vocoder = vocoder
        self.warm_up(lambda: self._sound(torch.zeros(config.AUDIO_LATENTS, config.AUDIO_CHANNELS)))

    def work(self, port: Port, opening: VaeRequest) -> None:
        if not opening.sound or opening.sound.shape != (config.AUDIO_LATENTS, config.AUDIO_CHANNELS):
            raise RequestError("in", "the message is not for this model")
        frames = self._video(to_tensor(opening.samples))
        sound = finite(self._sound(to_tensor(opening.sound)), "sound").cpu().numpy()
        port.reply(Files("video", [mp4(frames, config.FPS, opening.parameters.lossless, sound, config.SOUND_RATE)]))
        port.finish()

    def _sound(self, latents: Tensor) -> Tensor:
        return self._vocoder.samples(self._mel(latents))
