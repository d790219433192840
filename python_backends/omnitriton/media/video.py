"""Video files to frames."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from omnitriton.media.container import decode_packets, first_decodable, open_container, read_packets
from omnitriton.media.files import blaming, check_pixels, check_seconds, damaged
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.lazy import lazy
from omnitriton.protocol.messages import Attachment

av = lazy("av")

HIGHEST_FPS = 240
PADDING = 1 << 19  # pixels that a decoder may add to align its rows
FRAME_PIXELS = 1920 * 1080  # a larger video frame is scaled down as it is read
VIDEO_FPS = 2
FEWEST_FRAMES = 4
MOST_FRAMES = 64


class Video(NamedTuple):
    frames: np.ndarray  # [count, height, width, 3]
    fps: float


class FrameSampling(NamedTuple):
    picks: list[int]
    fps: float
    size: tuple[int, int]  # of a frame as it is stored


def read_frames(file: Attachment, most: int, size: tuple[int, int]) -> np.ndarray:
    """A video's first frames, upright, and cropped and scaled to `size`: [count, height, width, 3]."""
    with _video_stream(file) as stream:
        frames = islice(_frames(stream, file), most)
        return np.stack([np.asarray(ImageOps.fit(Image.fromarray(_upright(frame)), size)) for frame in frames])


def read_video(file: Attachment) -> Video:
    sampling = sample_video(file)
    return Video(np.stack([frame for frame in video_frames(file, sampling) if frame is not None]), sampling.fps)


def sample_video(file: Attachment) -> FrameSampling:
    """An even number of evenly spaced frames: two a second, within the limits above.

    It counts the packets, since a browser's recording has no length in its header.
    """
    with _video_stream(file) as stream:
        size = stream.codec_context.width, stream.codec_context.height
        stamps = [packet.pts or packet.dts or 0 for packet in read_packets(stream)]
        if not stamps or not all(size):
            raise damaged(file)
        span = float((max(stamps) - min(stamps)) * stream.time_base)
    count = len(stamps)
    check_seconds(file, max(span, count / HIGHEST_FPS))
    seconds = span * count / (count - 1) if span else 1.0
    wanted = min(max(int(seconds * VIDEO_FPS), FEWEST_FRAMES), MOST_FRAMES, max(count, 2)) // 2 * 2
    return FrameSampling(np.linspace(0, count - 1, wanted).round().astype(int).tolist(), wanted / seconds, size)


def video_frames(file: Attachment, sampling: FrameSampling) -> Iterator[np.ndarray | None]:
    """The picked frames, upright and of one size, with None for each that is passed over.

    The last frame that can be decoded stands in for any that are lost.
    """
    left = list(sampling.picks)
    size = None
    with _video_stream(file) as stream:
        for at, frame in enumerate(_frames(stream, file)):
            if at not in left:
                yield None
                continue
            kept = _upright(frame, size)
            size = (kept.shape[1], kept.shape[0])
            while at in left:
                left.remove(at)
                yield kept
        if left:
            yield from [_upright(frame, size)] * len(left)


@contextmanager
def _video_stream(file: Attachment) -> Iterator[Any]:
    """A decoder holds many frames at once, so each may have only a third of a picture's pixels."""
    with blaming(file, av.FFmpegError), open_container(file.data) as container:
        if not container.streams.video:
            raise RequestError(file.field, "the file holds no video")
        if not (stream := first_decodable(container.streams.video)):
            raise damaged(file)
        decoder = stream.codec_context
        limit = file.max_pixels // 3
        check_pixels(file, decoder.width, decoder.height, limit)
        decoder.thread_type = "AUTO"
        decoder.options = {"max_pixels": str(limit + PADDING)}  # a later frame may be larger
        yield stream


def _frames(stream: Any, file: Attachment) -> Iterator[Any]:
    """One at least."""
    frames = decode_packets(stream, read_packets(stream))
    if (first := next(frames, None)) is None:
        raise damaged(file)
    return chain([first], frames)


def _upright(frame: Any, size: tuple[int, int] | None = None) -> np.ndarray:
    """`size` is that of the frames before it, since a call's or a screen's recording may change size."""
    scale = min(1, (FRAME_PIXELS / (frame.width * frame.height)) ** 0.5)
    scaled = {"width": max(1, round(frame.width * scale)), "height": max(1, round(frame.height * scale))}
    stored = frame.to_ndarray(format="rgb24", interpolation="AREA" if scale < 1 else None, **scaled)
    pixels = np.rot90(stored, round(frame.rotation / 90))
    if size is None or size == (pixels.shape[1], pixels.shape[0]):
        return pixels
    return np.asarray(ImageOps.pad(Image.fromarray(pixels), size))
