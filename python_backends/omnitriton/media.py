"""Users' media files to arrays. PyAV is imported on use, so WAV works on hosts that lack it."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
import soundfile
import soxr
from PIL import Image, ImageOps

from omnitriton.errors import RequestError
from omnitriton.messages import Attachment
from omnitriton.topology import SAMPLE_RATE

HIGHEST_RATE, HIGHEST_FPS = 768_000, 240
PADDING = 1 << 19  # pixels that a decoder may add to align its rows
FRAME_PIXELS = 1920 * 1080  # a larger video frame is scaled down as it is read
SHORTEST_REFERENCE, LONGEST_REFERENCE = 1, 30
QUIET = 0.002  # a peak below this is silence
VIDEO_FPS, FEWEST_FRAMES, MOST_FRAMES = 2, 4, 64
PICTURES = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
# Playlist formats are left out: they would make FFmpeg open the files and URLs that they name.
CONTAINERS = "wav,w64,aiff,caf,mp3,aac,flac,ogg,amr,asf,mov,matroska,avi,mpegts,gif"
EXPECTED = {
    "audio": "WAV, MP3, M4A, FLAC, Ogg or WebM",
    "image": "PNG, JPEG, WebP, GIF, BMP or TIFF",
    "video": "MP4, MOV, WebM, MKV or AVI",
}

Image.MAX_IMAGE_PIXELS = None  # `max_input_pixels` takes the place of Pillow's own limit


class Video(NamedTuple):
    frames: np.ndarray  # [count, height, width, 3]
    fps: float


@contextmanager
def _reading(file: Attachment) -> Iterator[io.BytesIO]:
    try:
        yield io.BytesIO(file.data)
    except RequestError:
        raise
    except Exception as error:  # decoders raise every kind of error on a damaged file
        raise RequestError(file.field, f"the file is damaged, or is not {EXPECTED[file.kind]}") from error


def _container(source: io.BytesIO) -> Any:
    import av

    return av.open(source, container_options={"format_whitelist": CONTAINERS}, metadata_errors="ignore")


def read_audio(file: Attachment, rate: int) -> np.ndarray:
    """Mono float32 samples at `rate`."""
    samples = read_soundtrack(file, rate)
    if not len(samples):
        raise RequestError(file.field, "the file holds no sound")
    return samples


def read_reference(data: bytes) -> bytes:
    """A clip to clone a voice from, as float32 samples."""
    allowed = f"a reference is {SHORTEST_REFERENCE} to {LONGEST_REFERENCE} seconds of speech"
    # A little over is allowed, since lossy formats pad a clip.
    samples = read_soundtrack(Attachment("audio", data, "ref_audio", LONGEST_REFERENCE + 0.2), SAMPLE_RATE)
    if len(samples) < SHORTEST_REFERENCE * SAMPLE_RATE:
        raise RequestError("ref_audio", f"the clip lasts {len(samples) / SAMPLE_RATE:.2f} s; {allowed}")
    if np.abs(samples - samples.mean()).max() < QUIET:
        raise RequestError("ref_audio", f"the clip is silent; {allowed}")
    return samples.clip(-4, 4).astype("<f4").tobytes()


def read_soundtrack(file: Attachment, rate: int) -> np.ndarray:
    """As `read_audio`, but empty if the file has no sound."""
    with _reading(file) as source:
        blocks = _wav_blocks(source) if file.data[8:12] == b"WAVE" else _container_blocks(source, file)
        samples = _resample(blocks, rate, file)
    if not np.isfinite(samples).all():
        raise RequestError(file.field, "the file holds samples that are not numbers")
    return samples


def _wav_blocks(source: io.BytesIO) -> Iterator[tuple[np.ndarray, int]]:
    with soundfile.SoundFile(source) as wav:
        while len(block := wav.read(wav.samplerate, dtype="float32", always_2d=True)):
            yield block.mean(1), wav.samplerate


def _container_blocks(source: io.BytesIO, file: Attachment) -> Iterator[tuple[np.ndarray, int]]:
    import av

    to_float = av.AudioResampler("fltp")
    with _container(source) as container:
        if container.streams.audio and container.format.name in ("flac", "ogg"):  # tiny files, with exact headers
            _check_seconds(file, (container.duration or 0) / av.time_base)
        for frame in container.decode(audio=0) if container.streams.audio else ():
            for block in to_float.resample(frame):
                yield block.to_ndarray().mean(0), block.sample_rate


def _resample(blocks: Iterable[tuple[np.ndarray, int]], rate: int, file: Attachment) -> np.ndarray:
    """Block by block, since a small file can hold an hour at a very high rate."""
    pieces, seconds = [nothing := np.empty(0, np.float32)], 0.0
    for source_rate, run in groupby(blocks, lambda block: block[1]):
        if source_rate > HIGHEST_RATE:
            raise RequestError(file.field, f"its sample rate is {source_rate}, and the limit is {HIGHEST_RATE}")
        resampler = soxr.ResampleStream(source_rate, rate, 1)
        for block, _ in run:
            _check_seconds(file, seconds := seconds + len(block) / source_rate)
            pieces.append(block if source_rate == rate else resampler.resample_chunk(block))
        pieces.append(resampler.resample_chunk(nothing, last=True))
    return np.concatenate(pieces)


def _check_seconds(file: Attachment, seconds: float) -> None:
    if seconds > file.max_seconds:
        kind = "sound" if file.kind == "audio" else "video"
        raise RequestError(file.field, f"the {kind} is too long: the limit is {int(file.max_seconds)} seconds")


def _check_pixels(file: Attachment, width: int, height: int, limit: int) -> None:
    if width * height > limit:
        raise RequestError(file.field, f"{width}x{height} is too large: the limit is {limit} pixels")


def open_picture(source: io.BytesIO) -> Image.Image:
    """Reads its header only."""
    return Image.open(source, formats=PICTURES)


def read_image(file: Attachment) -> Image.Image:
    """Upright RGB, with white behind whatever is transparent."""
    picture = _read_rgba(file)
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")


def read_mask(file: Attachment) -> Image.Image:
    """Grey, and white where a picture is to be redrawn: the file's transparent part, or if it has none, its white."""
    picture = _read_rgba(file)
    clear = ImageOps.invert(picture.getchannel("A"))
    return clear if clear.getbbox() else picture.convert("L")


def _read_rgba(file: Attachment) -> Image.Image:
    with _reading(file) as source:
        _check_pixels(file, *(picture := open_picture(source)).size, file.max_pixels)
        ImageOps.exif_transpose(picture, in_place=True)
        if picture.mode.startswith("I;16"):  # Pillow would clip these to white
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        return picture.convert("RGBA")


def read_frames(file: Attachment, most: int, size: tuple[int, int]) -> np.ndarray:
    """A video's first frames, upright, and cropped and scaled to `size`: [count, height, width, 3]."""
    with _reading(file) as source, _container(source) as container:
        frames = islice(_frames(container, file), most)
        return np.stack([np.asarray(ImageOps.fit(Image.fromarray(_upright(frame)), size)) for frame in frames])


def read_video(file: Attachment) -> Video:
    """An even number of evenly spaced upright frames: two a second, within the limits above."""
    with _reading(file) as source:
        count, seconds = _measure_video(source, file)
        wanted = min(max(int(seconds * VIDEO_FPS), FEWEST_FRAMES), MOST_FRAMES, max(count, 2)) // 2 * 2
        picks = np.linspace(0, count - 1, wanted).round().astype(int).tolist()
        with _container(io.BytesIO(file.data)) as container:
            kept = {at: _upright(frame) for at, frame in enumerate(_frames(container, file)) if at in picks}
        return Video(np.stack([kept[min(at, max(kept))] for at in picks]), wanted / seconds)


def _measure_video(source: io.BytesIO, file: Attachment) -> tuple[int, float]:
    """Frames and seconds, from the packets: a browser's recording has neither in its header."""
    with _container(source) as container:
        if not container.streams.video:
            raise RequestError(file.field, "the file holds no video")
        stream = container.streams.video[0]
        stamps = [packet.pts or packet.dts or 0 for packet in container.demux(stream) if packet.size]
        span = float((max(stamps) - min(stamps)) * stream.time_base)
    _check_seconds(file, max(span, len(stamps) / HIGHEST_FPS))
    return len(stamps), span * len(stamps) / (len(stamps) - 1) if span else 1.0


def _frames(container: Any, file: Attachment) -> Iterator[Any]:
    """A decoder holds many frames at once, so each may have only a third of a picture's pixels."""
    decoder, limit = container.streams.video[0].codec_context, file.max_pixels // 3
    _check_pixels(file, decoder.width, decoder.height, limit)
    decoder.thread_type, decoder.options = "AUTO", {"max_pixels": str(limit + PADDING)}  # a later frame may be larger
    return container.decode(video=0)


def _upright(frame: Any) -> np.ndarray:
    scale = min(1, (FRAME_PIXELS / (frame.width * frame.height)) ** 0.5)
    size = {"width": max(1, round(frame.width * scale)), "height": max(1, round(frame.height * scale))}
    return np.rot90(
        frame.to_ndarray(format="rgb24", interpolation="AREA" if scale < 1 else None, **size),
        round(frame.rotation / 90),
    )
