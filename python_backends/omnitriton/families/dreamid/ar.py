"""The first stage: it checks a request, and encodes its texts, faces and voices."""

from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from PIL import Image

from omnitriton.families.dreamid import DreamID, config
from omnitriton.families.dreamid.audio_vae import VoiceEncoder
from omnitriton.families.dreamid.dit import MOST_PEOPLE
from omnitriton.families.dreamid.text_encoder import TextEncoder, tokenize
from omnitriton.families.dreamid.video_vae import FaceEncoder
from omnitriton.media.audio import is_silent, read_audio
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Array, Attachment, DiffusionRequest, DitRequest
from omnitriton.protocol.parameters import DiffusionParameters
from omnitriton.stages.arrays import to_array
from omnitriton.stages.cache import ContentCache
from omnitriton.stages.context import StageContext
from omnitriton.stages.diffusion import validation
from omnitriton.stages.diffusion.patches import PATCH
from omnitriton.stages.diffusion.serial_worker import SerialWorker
from omnitriton.stages.worker import Port

# The makers' defaults.
SIZE = 1280, 704
STEPS = 50
SCALES = {"guidance_scale": 3.0, "image_guidance_scale": 1.5, "audio_guidance_scale": 4.0, "voice_guidance_scale": 2.0}
FLOW_SHIFT = 5.0
NEGATIVE_PROMPTS = {
    "negative_prompt": "jitter, bad hands, blur, distortion",
    "audio_negative_prompt": "robotic, muffled, echo, distorted",
}
LENGTH = {"num_frames": config.FRAMES, "fps": config.FPS, "seconds": config.FRAMES // config.FPS}
PAUSE = 0.1  # of the loudest second's level


class ReferenceWorker(SerialWorker):
    """Owns the three encoders and the cache of texts' states. The stage's side thread runs it."""

    takes = DiffusionRequest

    def __init__(
        self, context: StageContext[DreamID], tokenizer: Any, text: TextEncoder, face: FaceEncoder, voice: VoiceEncoder
    ) -> None:
        super().__init__(context)
        self._tokenizer = tokenizer
        self._encode_text = text
        self._encode_face = face
        self._encode_voice = voice
        self._texts = ContentCache[Array](32)
        self.warm_up(lambda: (text([0, 0]), face(Image.new("RGB", SIZE)), voice(torch.zeros(config.SOUND_RATE))))

    def counters(self) -> dict[str, int]:
        return {"prompt_cache_hits": self._texts.hits}

    def work(self, port: Port, opening: DiffusionRequest) -> None:
        given = self._complete(opening.parameters)
        assert given.width and given.height
        pictures = validation.read_pictures(opening.images, MOST_PEOPLE)
        if not pictures or len(opening.audio) != len(pictures):
            sent = f"this has {len(pictures)} and {len(opening.audio)}"
            problem = f"send a picture of each person's face and a recording of their voice, for one or two: {sent}"
            raise RequestError("audio" if pictures else "image", problem)
        seconds = [*map(_voice_sample, opening.audio)]
        texts = {"text_input": opening.text}
        for key, usual in NEGATIVE_PROMPTS.items():
            texts[f"sampling_parameters.{key}"] = usual if getattr(given, key) is None else getattr(given, key)
        prompts = [self._states(field, text) for field, text in texts.items()]
        faces = torch.cat([self._encode_face(_on_white(each, (given.width, given.height))) for each in pictures], 1)
        voices = [self._encode_voice(torch.from_numpy(each)) for each in seconds]
        # The makers draw noise for the references' places too.
        video = _noise(given, config.VIDEO_CHANNELS, config.VIDEO_LATENTS + len(pictures), *faces.shape[2:])
        audio = _noise(given, config.AUDIO_LATENTS + sum(map(len, voices)), config.AUDIO_CHANNELS)
        request = DitRequest(
            given,
            prompts=prompts,
            noise=to_array(video[:, : config.VIDEO_LATENTS]),
            sound_noise=to_array(audio[: config.AUDIO_LATENTS]),
            references=[*map(to_array, (faces, *voices))],
        )
        port.forward(request)
        port.finish()

    def _complete(self, given: DiffusionParameters) -> DiffusionParameters:
        validation.check_keys(given, (*SCALES, *NEGATIVE_PROMPTS, *LENGTH, "flow_shift", "lossless"))
        for key, only in LENGTH.items():
            if getattr(given, key) not in (None, only):
                raise validation.refuse(
                    key, f"this model makes only videos of one length: leave it out, or give {only}"
                )
        given = validation.filled(given, SIZE, STEPS, flow_shift=FLOW_SHIFT, **SCALES)
        given = replace(given, num_frames=config.FRAMES, fps=config.FPS)
        validation.check_limits(given, self.settings, PATCH * config.VAE_SCALE)
        return given

    def _states(self, field: str, text: str) -> Array:
        return self._texts.get_or_make(
            text, lambda: to_array(self._encode_text(tokenize(self._tokenizer, field, text)))
        )


def _voice_sample(file: Attachment) -> np.ndarray:
    """Its second second, as the makers take it, or else its last. Where that is a pause, its loudest."""
    rate = config.SOUND_RATE
    samples = read_audio(file, rate)
    if len(samples) < rate:
        raise RequestError(file.field, f"a voice needs a second of speech, and this has {len(samples) / rate:.2f}")
    usual = samples[: 2 * rate][-rate:]
    seconds = [usual, *(samples[: at + rate][-rate:] for at in range(0, len(samples), rate))]
    loudest = max(seconds, key=np.std)
    if is_silent(loudest):
        raise RequestError(file.field, "a voice needs a second of speech, and this is silent")
    return (loudest if usual.std() < PAUSE * loudest.std() else usual).copy()


def _on_white(picture: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Whole, as large as fits, and in the middle."""
    shape = picture.width / picture.height
    fitted = (size[0], int(size[0] / shape)) if shape > size[0] / size[1] else (int(size[1] * shape), size[1])
    resized = picture.resize((max(fitted[0], 1), max(fitted[1], 1)), Image.Resampling.LANCZOS)
    page = Image.new("RGB", size, "white")
    page.paste(resized, ((size[0] - resized.width) // 2, (size[1] - resized.height) // 2))
    return page


def _noise(given: DiffusionParameters, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(given.seed))
