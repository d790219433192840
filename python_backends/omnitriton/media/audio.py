"""Recordings and soundtracks to samples."""

from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import chain, groupby
from typing import Any

import numpy as np
import soxr

from omnitriton.media import voice_store
from omnitriton.media.files import blaming, check_seconds
from omnitriton.media.soundtrack import check_parts, sound_frames
from omnitriton.media.voice_store import Clip
from omnitriton.media.wav import Pcm, plain_wav
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.lazy import lazy
from omnitriton.protocol.messages import Attachment

av = lazy("av")


HIGHEST_RATE = 768_000
BLOCK_SECONDS = 10  # the most that is read at a time
BLOCK_SAMPLES = 1 << 20  # likewise
CANCELLED = 0.25  # a mix with less than this share of the power that unrelated channels would give it
NO_SAMPLES = np.empty(0, np.float32)
SHORTEST_REFERENCE = 1
LONGEST_REFERENCE = 30
QUIET = 0.002  # a peak below this is silence


def is_silent(samples: np.ndarray) -> bool:
    """A constant offset is no sound."""
    return bool(np.abs(samples - samples.mean()).max() < QUIET)


def read_audio(file: Attachment, rate: int) -> np.ndarray:
    """Mono float32 samples at `rate`."""
    samples = read_soundtrack(file, rate)
    if not len(samples):
        raise RequestError(file.field, "the file holds no sound")
    return samples


def read_reference(data: bytes, text: str | None = None) -> Clip:
    """A clip to clone a voice from, at its own rate as far as a stored voice may have that."""
    allowed = f"a reference is {SHORTEST_REFERENCE} to {LONGEST_REFERENCE} seconds of speech"
    # A little over is allowed, since lossy formats pad a clip.
    file = Attachment("audio", data, "ref_audio", LONGEST_REFERENCE + 0.2)
    blocks = _source_blocks(file)
    first = next(blocks, (NO_SAMPLES, voice_store.LOWEST_RATE))
    rate = min(max(first[1], voice_store.LOWEST_RATE), voice_store.HIGHEST_RATE)
    samples = np.concatenate([NO_SAMPLES, *_checked(chain([first], blocks), rate, file)])
    if len(samples) < SHORTEST_REFERENCE * rate:
        raise RequestError("ref_audio", f"the clip lasts {len(samples) / rate:.2f} s; {allowed}")
    if is_silent(samples):
        raise RequestError("ref_audio", f"the clip is silent; {allowed}")
    return Clip(samples.clip(-4, 4).astype("<f4").tobytes(), text, rate)


def clip_samples(clip: Clip, rate: int) -> np.ndarray:
    samples = np.frombuffer(clip.samples, "<f4")
    return samples if clip.sample_rate == rate else soxr.resample(samples, clip.sample_rate, rate)


def read_soundtrack(file: Attachment, rate: int) -> np.ndarray:
    """As `read_audio`, but empty if the file has no sound."""
    return np.concatenate([NO_SAMPLES, *sound_blocks(file, rate)])


def sound_blocks(file: Attachment, rate: int) -> Iterator[np.ndarray]:
    """The soundtrack, decoded as it is asked for."""
    yield from _checked(_source_blocks(file), rate, file)


def _source_blocks(file: Attachment) -> Iterator[tuple[np.ndarray, int]]:
    """Each with its own rate."""
    pcm = plain_wav(file.data)
    return _pcm_blocks(pcm, file) if pcm else _decoded_blocks(file)


def _checked(blocks: Iterable[tuple[np.ndarray, int]], rate: int, file: Attachment) -> Iterator[np.ndarray]:
    for block in _resampled(blocks, rate, file):
        if not np.isfinite(block).all():
            raise RequestError(file.field, "the file holds samples that are not numbers")
        yield block


def sound_seconds(file: Attachment) -> Iterator[float]:
    """The soundtrack's length, in parts. No samples are kept, and few containers' headers can be trusted."""
    if pcm := plain_wav(file.data):
        parts: Iterable[float] = [len(pcm.samples) / pcm.rate]
    else:
        parts = (frame.samples / frame.sample_rate for frame in sound_frames(file))
    total = 0.0
    for seconds in parts:
        total += seconds
        check_seconds(file, total)
        yield seconds


def _pcm_blocks(pcm: Pcm, file: Attachment) -> Iterator[tuple[np.ndarray, int]]:
    count, channels = pcm.samples.shape
    check_seconds(file, count / pcm.rate)
    size = min(BLOCK_SECONDS * pcm.rate, BLOCK_SAMPLES // channels)
    for start in range(0, count, size):
        block = pcm.samples[start : start + size] * np.float32(1 / 32768)
        yield _mono(block.T), pcm.rate


def _decoded_blocks(file: Attachment) -> Iterator[tuple[np.ndarray, int]]:
    """The rate, layout and sample format may change at any frame."""
    runs = groupby(sound_frames(file), _frame_format)
    for part, ((rate, channels, *_), frames) in enumerate(runs, 1):
        check_parts(file, part)
        size = min(rate, BLOCK_SAMPLES // channels)  # a second, so that a turn stays short
        for block in _gathered(_float_frames(frames, file), size):
            yield _mono(block), rate


def _float_frames(frames: Iterable[Any], file: Attachment) -> Iterator[np.ndarray]:
    """[channels, count]. Most decoders give floats already."""
    to_float = av.AudioResampler("flt")
    for frame in frames:
        channels = frame.layout.nb_channels
        if frame.format.name == "fltp" and channels < 8:  # older PyAVs crash on eight planes
            yield frame.to_ndarray()
            continue
        with blaming(file, av.FFmpegError):
            converted = to_float.resample(frame)
        yield from (each.to_ndarray().reshape(-1, channels).T for each in converted)


def _gathered(frames: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    pending = []
    count = 0
    for frame in frames:
        pending.append(frame)
        count += frame.shape[1]
        if count >= size:
            yield np.concatenate(pending, axis=1)
            pending.clear()
            count = 0
    if pending:
        yield np.concatenate(pending, axis=1)


def _frame_format(frame: Any) -> tuple[int, int, str, str]:
    return frame.sample_rate, frame.layout.nb_channels, frame.layout.name, frame.format.name


def _mono(channels: np.ndarray) -> np.ndarray:
    """Their mean, or if they cancel, as a miswired microphone's do, the first that is loud."""
    if len(channels) == 1:
        return channels[0]
    total = reduce(np.add, channels)  # NumPy's own mean over interleaved channels is ten times as slow
    powers = np.array([_power(channel) for channel in channels])
    if _power(total) < CANCELLED * powers.sum():
        return channels[np.argmax(powers >= powers.max() / 2)].copy()
    return total / np.float32(len(channels))


def _power(samples: np.ndarray) -> float:
    return float(np.einsum("i,i", samples, samples))


def _resampled(blocks: Iterable[tuple[np.ndarray, int]], rate: int, file: Attachment) -> Iterator[np.ndarray]:
    """Block by block, since a small file can hold an hour at a very high rate."""
    seconds = 0.0
    for source_rate, run in groupby(blocks, lambda block: block[1]):
        if source_rate > HIGHEST_RATE:
            raise RequestError(file.field, f"its sample rate is {source_rate}, and the limit is {HIGHEST_RATE}")
        resampler = None if source_rate == rate else soxr.ResampleStream(source_rate, rate, 1)
        for block, _ in run:
            seconds += len(block) / source_rate
            check_seconds(file, seconds)
            yield resampler.resample_chunk(block) if resampler else block
        if resampler:
            yield resampler.resample_chunk(NO_SAMPLES, last=True)
