"""Speech as a file, in pieces as it comes or whole. PCM, G.711 and WAV work without PyAV."""

import asyncio
import io
import struct
from collections.abc import AsyncGenerator
from typing import Any, Literal, NamedTuple

import numpy as np
import soundfile
import soxr

from omnitriton.gateway.triton_client import Chunks
from omnitriton.protocol.lazy import lazy
from omnitriton.sdk import SAMPLE_RATE, Chunk

av = lazy("av")


Format = Literal["mp3", "opus", "aac", "flac", "wav", "pcm", "ulaw", "mulaw", "alaw"]
MEDIA_TYPES = {kind: f"audio/{kind}" for kind in ("aac", "flac", "wav", "pcm")} | {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "ulaw": "audio/PCMU",
    "mulaw": "audio/PCMU",
    "alaw": "audio/PCMA",
}
LAWS = {"ulaw": "ULAW", "mulaw": "ULAW", "alaw": "ALAW"}  # G.711's, by libsndfile's names
TELEPHONE_RATE = 8000
UNKNOWN = 0xFFFF_FFFF  # a streamed WAV's length


class _Codec(NamedTuple):
    container: str
    name: str
    options: dict[str, str]


CODECS = {
    # Bare frames, so that files joined end to end are one valid file.
    "mp3": _Codec("mp3", "libmp3lame", {"id3v2_version": "0", "write_xing": "0"}),
    "opus": _Codec("ogg", "libopus", {"page_duration": "20000"}),  # microseconds; the default holds back a second
    "aac": _Codec("adts", "aac", {}),
    "flac": _Codec("flac", "flac", {"metadata_header_padding": "0"}),
}


def usual_rate(kind: str) -> int:
    return TELEPHONE_RATE if kind in LAWS else SAMPLE_RATE


async def encoded(chunks: Chunks, kind: str, rate: int | None = None) -> AsyncGenerator[tuple[Chunk, bytes], None]:
    """Each chunk, with the file's next bytes. There may be none yet, and the last chunk has all that remain."""
    rate = rate or usual_rate(kind)
    resampler = None
    compressor: _Compressor | None = None
    pipe = _Pipe()
    header = _wav_header(rate, UNKNOWN) if kind == "wav" else b""
    async for chunk in chunks:
        last = bool(chunk.finish_reason)
        if not resampler and chunk.sample_rate != rate:
            resampler = soxr.ResampleStream(chunk.sample_rate, rate, 1, "int16")
        samples = resampler.resample_chunk(chunk.audio, last) if resampler else chunk.audio
        if not (len(samples) or last):
            yield chunk, b""
        elif kind in CODECS:
            compressor = compressor or await asyncio.to_thread(_Compressor, kind, rate, pipe)
            await asyncio.to_thread(compressor.add, samples, last)
            yield chunk, pipe.take()
        else:
            yield chunk, header + _bare(samples, kind)
            header = b""


async def file(reply: Chunk, kind: str, rate: int | None = None) -> bytes:
    """A whole recording, whose header has its length."""
    rate = rate or usual_rate(kind)

    def write() -> bytes:
        resampled = reply.audio if rate == reply.sample_rate else soxr.resample(reply.audio, reply.sample_rate, rate)
        if kind in CODECS:
            output = io.BytesIO()
            _Compressor(kind, rate, output).add(resampled, last=True)
            return output.getvalue()
        return wav(resampled.tobytes(), rate) if kind == "wav" else _bare(resampled, kind)

    return await asyncio.to_thread(write)


def load_codecs() -> None:
    _Compressor("mp3", SAMPLE_RATE, _Pipe()).add(np.zeros(1, np.int16), last=True)


def wav(pcm: bytes, rate: int) -> bytes:
    return _wav_header(rate, len(pcm)) + pcm


def _bare(samples: np.ndarray, kind: str) -> bytes:
    if kind not in LAWS:
        return samples.tobytes()
    output = io.BytesIO()
    soundfile.write(output, samples, TELEPHONE_RATE, LAWS[kind], format="RAW")
    return output.getvalue()


def _wav_header(rate: int, size: int) -> bytes:
    layout = struct.pack("<IHHIIHH", 16, 1, 1, rate, 2 * rate, 2, 16)  # PCM, mono, 16 bits
    return struct.pack(
        "<4sI8s20s4sI", b"RIFF", min(36 + size, UNKNOWN), b"WAVEfmt ", layout, b"data", min(size, UNKNOWN)
    )


class _Pipe:
    """It has no `seek`, so a muxer never goes back to what was sent."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self.write = self._pieces.append

    def take(self) -> bytes:
        data = b"".join(self._pieces)
        self._pieces.clear()
        return data


class _Compressor:
    def __init__(self, kind: str, rate: int, output: Any) -> None:
        codec = CODECS[kind]
        self._rate = rate
        self._written = 0
        self._container: Any = av.open(
            output, "w", codec.container, container_options=codec.options | {"flush_packets": "1"}
        )
        self._stream: Any = self._container.add_stream(
            codec.name, 48_000 if kind == "opus" else rate, layout="mono", bit_rate=min(64_000, 4 * rate)
        )
        self._container.start_encoding()

    def add(self, samples: np.ndarray, last: bool) -> None:
        if len(samples):
            frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
            frame.sample_rate = self._rate
            frame.pts = self._written
            self._written += len(samples)
            self._container.mux(self._stream.encode(frame))
        if last:
            self._container.mux(self._stream.encode(None))
            self._container.close()
