"""A chat's file to what the towers take. It is measured first, so that a prompt that is too long costs little."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import InterpolationMode, resize
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from omnitriton.layers.spectrogram import RATE
from omnitriton.media.audio import sound_blocks, sound_seconds
from omnitriton.media.image import picture_size, read_image
from omnitriton.media.video import FrameSampling, sample_video, video_frames
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Attachment
from omnitriton.protocol.settings import Settings
from omnitriton.stages.encoder.audio_tower import AudioTower, Sound
from omnitriton.stages.encoder.pool import Slices
from omnitriton.stages.encoder.towers import Towers
from omnitriton.stages.encoder.vision_tower import Frame, VisionTower
from omnitriton.stages.encoder.whole_clip_tower import WholeClipTower
from omnitriton.text.chat_template import ChatTemplate

LOW_DETAIL = 512 * 512  # pixels, as at OpenAI
FEWEST_CELLS = 128  # in a video's frame, as transformers' processors have it
MOST_CELLS = 768  # likewise
SHORT_SOUND = 30 * RATE  # samples, that may be kept from measuring a file
SHORTEST_SOUND = RATE // 10  # the spectrogram needs a few windows
BYTES_A_PIXEL = 12  # while a picture is decoded, turned and put on white
FRAMES_IN_DECODER = 24


class Decoded(NamedTuple):
    """A file's run of the prompt. In `tokens` and `offsets`, the frames' and the sound's positions may take turns."""

    tokens: list[int]
    offsets: Tensor  # [positions, 3]
    frames: list[Frame]
    vision_positions: np.ndarray  # of their cells
    sound: Sound | None
    audio_positions: np.ndarray


class Plan(NamedTuple):
    positions: int  # it may be out by a few, since lossy sound is padded
    memory: int  # bytes that decoding takes
    decode: Callable[[], Slices[Decoded]]
    read: bool = False  # so that little is left for `decode`


class Preprocessor:
    """It holds only limits, and the `DecodePool` runs its work. `limits` are a picture's fewest and most pixels.

    A family may override `sound`, `picture` and `video`, which lay a file's run out.
    """

    def __init__(
        self,
        towers: Towers,
        audio: AudioTower | WholeClipTower | None,
        vision: VisionTower,
        limits: Any,
        settings: Settings,
        template: ChatTemplate,
    ) -> None:
        self.towers = towers
        self.template = template
        self._audio = audio
        self._vision = vision
        self._side = towers.vision.patch * towers.vision.merge  # of a cell
        self._fewest_pixels: int = limits["shortest_edge"]
        self._most_pixels: int = limits["longest_edge"]
        self._settings = settings

    def plan(self, file: Attachment, with_sound: bool, keep: bool) -> Slices[Plan]:
        """With `keep`, a short recording is decoded once and for all."""
        if file.kind == "audio":
            return (yield from self._plan_sound(file, keep))
        if file.kind == "video":
            return (yield from self._plan_video(file, with_sound))
        stored = picture_size(file)
        budget = {"low": LOW_DETAIL, "high": self._most_pixels}.get(
            file.detail or "", self._settings.image_pixel_budget
        )
        size = self._fit(file, stored, self._fewest_pixels, min(budget, self._most_pixels))
        memory = BYTES_A_PIXEL * (stored[0] * stored[1] + size[0] * size[1])
        return Plan(self._cells(size), memory, partial(self._decode_picture, file, stored, size))

    def _fit(self, file: Attachment, size: tuple[int, int], fewest: int, most: int) -> tuple[int, int]:
        try:
            height, width = smart_resize(size[1], size[0], self._side, min(fewest, most), most)
        except (ValueError, ZeroDivisionError) as error:  # a shape too thin to cut into patches
            raise RequestError(file.field, str(error)) from None
        return width, height

    def _cells(self, size: tuple[int, int]) -> int:
        return size[0] * size[1] // self._side**2

    def _plan_sound(self, file: Attachment, keep: bool) -> Slices[Plan]:
        blocks = (yield from _read_sound(file, SHORT_SOUND)) if keep else None
        count = sum(map(len, blocks)) if blocks is not None else (yield from _count_samples(file))
        return Plan(self._sound_positions(count), 12 * count, partial(self._decode_sound, file, blocks), bool(blocks))

    def _sound_positions(self, samples: int) -> int:
        assert self.towers.audio
        return self.towers.audio.positions(self.towers.audio.frames(max(samples, SHORTEST_SOUND)))

    def _decode_sound(self, file: Attachment, blocks: list[np.ndarray] | None) -> Slices[Decoded]:
        decoded = self.sound(blocks or (yield from _read_sound(file)) or [])
        if not decoded:
            raise RequestError(file.field, "the file holds no sound")
        return decoded

    def sound(self, blocks: list[np.ndarray]) -> Decoded | None:
        if not self._audio or not (count := sum(map(len, blocks))):
            return None
        samples = np.concatenate([*blocks, np.zeros(max(0, SHORTEST_SOUND - count), np.float32)])
        audio_positions = np.arange(self._sound_positions(count))
        offsets = torch.from_numpy(audio_positions.astype(np.float32).repeat(3).reshape(-1, 3))
        tokens = [self.towers.config.audio_token_id] * len(audio_positions)
        return Decoded(tokens, offsets, [], audio_positions[:0], self._audio.cut(samples), audio_positions)

    def _decode_picture(self, file: Attachment, stored: tuple[int, int], size: tuple[int, int]) -> Slices[Decoded]:
        picture = read_image(file, size)
        yield
        turned = (picture.width > picture.height) != (stored[0] > stored[1])
        pixels = _resized(picture, size[::-1] if turned else size)
        return self.picture(self._vision.cut(pixels[None]))

    def picture(self, frame: Frame) -> Decoded:
        return self._patches(self.towers.config.image_token_id, [frame], torch.zeros(1))

    def _plan_video(self, file: Attachment, with_sound: bool) -> Slices[Plan]:
        sampling = sample_video(file)
        count = len(sampling.picks)
        samples = (yield from _count_samples(file)) if with_sound else 0
        size = self._frame_size(file, sampling.size, count)
        positions = self._cells(size) * count // self.towers.vision.frames
        positions += self._sound_positions(samples) if samples else 0
        memory = (
            3 * (FRAMES_IN_DECODER * sampling.size[0] * sampling.size[1] + count * size[0] * size[1]) + 12 * samples
        )
        return Plan(positions, memory, partial(self._decode_video, file, sampling, bool(samples)))

    def _frame_size(self, file: Attachment, size: tuple[int, int], frames: int) -> tuple[int, int]:
        most = MOST_CELLS * self._side**2
        share = self._settings.video_pixel_budget // frames
        budget = {"low": min(share, LOW_DETAIL // 2), "high": most}.get(file.detail or "", share)
        return self._fit(file, size, FEWEST_CELLS * self._side**2, min(budget, most))

    def _decode_video(self, file: Attachment, sampling: FrameSampling, with_sound: bool) -> Slices[Decoded]:
        together = self.towers.vision.frames
        size = None
        pending = []
        frames = []
        for pixels in video_frames(file, sampling):
            if pixels is not None:
                size = size or self._frame_size(file, (pixels.shape[1], pixels.shape[0]), len(sampling.picks))
                pending.append(_resized(pixels, size))
            if len(pending) == together:
                frames.append(self._vision.cut(np.stack(pending)))
                pending.clear()
            yield
        video = self.video(frames, sampling.fps)
        sound = self.sound((yield from _read_sound(file)) or []) if with_sound else None
        return self._interleave(video, sound) if sound else video

    def video(self, frames: list[Frame], fps: float) -> Decoded:
        """`fps` is of the frames that were sampled, of which each of these holds a few."""
        seconds = torch.arange(len(frames)).float() * (self.towers.vision.frames / fps)
        return self._patches(self.towers.config.video_token_id, frames, self.towers.times(seconds))

    def _patches(self, token: int, frames: list[Frame], times: Tensor) -> Decoded:
        """`times` are the frames' rotary ones."""
        rows, columns = (frames[0].places[0, 2:] // self.towers.vision.merge).tolist()
        offsets = torch.cartesian_prod(times, torch.arange(rows).float(), torch.arange(columns).float())
        vision_positions = np.arange(len(offsets))
        return Decoded([token] * len(vision_positions), offsets, frames, vision_positions, None, vision_positions[:0])

    def _interleave(self, video: Decoded, sound: Decoded) -> Decoded:
        order = self.towers.order(video.offsets[:, 0], sound.offsets[:, 0])
        tokens = torch.tensor(video.tokens + sound.tokens)[order].tolist()
        offsets = torch.cat([video.offsets, sound.offsets])[order]
        vision_positions, audio_positions = np.split(order.numpy().argsort(), [len(video.tokens)])
        return Decoded(tokens, offsets, video.frames, vision_positions, sound.sound, audio_positions)


def _read_sound(file: Attachment, most: float = np.inf) -> Slices[list[np.ndarray] | None]:
    """None if it has more samples than that."""
    blocks = []
    count = 0
    for block in sound_blocks(file, RATE):
        blocks.append(block)
        count += len(block)
        if count > most:
            return None
        yield
    return blocks


def _count_samples(file: Attachment) -> Slices[int]:
    total = 0.0
    for seconds in sound_seconds(file):
        total += seconds
        yield
    return round(total * RATE)


def _resized(picture: Image.Image | np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """As transformers' processors do it."""
    channels = torch.from_numpy(np.array(picture, order="C")).permute(2, 0, 1)
    return resize(channels, [size[1], size[0]], InterpolationMode.BICUBIC, antialias=True).permute(1, 2, 0).numpy()
