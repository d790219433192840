"""Media files, made as recorders and cameras write them."""

import io

import av
import numpy as np
import soundfile
import soxr
from PIL import Image

CODECS = {"mp3": ("mp3", "libmp3lame"), "m4a": ("ipod", "aac"), "webm": ("webm", "libopus"), "opus": ("ogg", "libopus")}


def chirp(seconds, rate=16_000, pitch=200):
    t = np.arange(int(seconds * rate)) / rate
    return (0.4 * np.sin(2 * np.pi * pitch * t * (1 + t))).astype(np.float32)


def wav(samples, rate=16_000):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, "FLOAT" if samples.dtype == np.float32 else "PCM_16", format="WAV")
    return file.getvalue()


def recording(samples, rate, kind, new_rate, channels):
    """Float samples as a file of another kind, rate and number of channels."""
    resampled, file = np.tile(soxr.resample(samples, rate, new_rate), (channels, 1)), io.BytesIO()
    if kind in CODECS:
        with av.open(file, "w", CODECS[kind][0]) as container:
            _add_sound(container, container.add_stream(CODECS[kind][1], new_rate), resampled, new_rate)
    else:
        soundfile.write(file, resampled.T, new_rate, format=kind)
    return file.getvalue()


def _add_sound(container, stream, samples, rate):
    stream.layout = "mono" if len(samples) == 1 else "stereo"
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", stream.layout.name)
    frame.sample_rate, frame.pts = rate, 0
    container.mux([*stream.encode(frame), *stream.encode(None)])


def pixels(seed, height=64, width=96):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    return coarse.repeat(8, 0).repeat(8, 1)


def picture(image, kind="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def video(frames, fps=2, sound=None, lossless=True):
    file = io.BytesIO()
    with av.open(file, "w", "matroska" if lossless else "mp4") as container:
        stream = container.add_stream("ffv1" if lossless else "mpeg4", fps)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = "bgr0" if lossless else "yuv420p"
        if sound is not None:
            _add_sound(container, container.add_stream("pcm_f32le", 16_000, layout="mono"), sound[None], 16_000)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode(None))
    return file.getvalue()
