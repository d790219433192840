"""Media files, made as recorders and cameras write them."""

import io

import av
import numpy as np
import soundfile
import soxr
from PIL import Image

FRAGMENTS = {"movflags": "empty_moov+default_base_moof", "frag_duration": "500000"}
CODECS = {  # the muxer, the encoder and the muxer's options
    "mp3": ("mp3", "libmp3lame", {}),
    "m4a": ("ipod", "aac", {}),
    "webm": ("webm", "libopus", {}),
    "opus": ("ogg", "libopus", {"page_duration": "100000"}),
    "aac": ("adts", "aac", {}),
    "fragmented mp4": ("mp4", "aac", FRAGMENTS),
    "live webm": ("webm", "libopus", {"live": "1"}),  # with no length or index, as a browser records it
}


def chirp(seconds, rate=16_000, pitch=200):
    t = np.arange(int(seconds * rate)) / rate
    return (0.4 * np.sin(2 * np.pi * pitch * t * (1 + t))).astype(np.float32)


def two_voices():
    """Clips as unlike as can be, since a tiny random speaker encoder hardly tells two pitches apart."""
    hiss = np.random.default_rng(0).normal(0, 0.2, 32_000).astype(np.float32)
    return wav(chirp(2, pitch=120)), wav(chirp(2, pitch=900) + hiss)


def wav(samples, rate=16_000):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, "FLOAT" if samples.dtype == np.float32 else "PCM_16", format="WAV")
    return file.getvalue()


def recording(samples, rate, kind, new_rate, channels):
    """Float samples as a file of another kind, rate and number of channels."""
    resampled = np.tile(soxr.resample(samples, rate, new_rate), (channels, 1))
    file = io.BytesIO()
    if kind in CODECS:
        muxer, encoder, options = CODECS[kind]
        with av.open(file, "w", muxer, options=options) as container:
            _add_sound(container, container.add_stream(encoder, new_rate), resampled, new_rate)
    else:
        soundfile.write(file, resampled.T, new_rate, format=kind)
    return file.getvalue()


def _add_sound(container, stream, samples, rate):
    stream.layout = "mono" if len(samples) == 1 else "stereo"
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", stream.layout.name)
    frame.sample_rate = rate
    frame.pts = 0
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
