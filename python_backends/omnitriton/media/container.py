"""FFmpeg's demuxers and decoders, driven as a player drives them: past damage, and as far as the file goes."""

import errno
import os
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from omnitriton.protocol.lazy import lazy

av = lazy("av")

# Playlist formats are left out: they would make FFmpeg open the files and URLs that they name.
CONTAINERS = "wav,w64,aiff,caf,mp3,aac,flac,ogg,amr,asf,mov,matroska,avi,mpegts,gif"
BUFFER_BYTES = 1 << 18  # each refill waits for the GIL
MOST_ERRORS = 10_000  # in a stream. They count towards no other limit


class _Source:
    """A file in memory, uncopied. A bad seek fails as FFmpeg expects, where `BytesIO` would raise through it."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._data = data
        self._position = 0

    def read(self, size: int) -> bytes:
        chunk = bytes(self._data[self._position : self._position + size])
        self._position += len(chunk)
        return chunk

    def seek(self, offset: int, whence: int) -> int:
        origin = {os.SEEK_CUR: self._position, os.SEEK_END: len(self._data)}.get(whence, 0)
        if not 0 <= origin + offset < 1 << 63:
            return -errno.EINVAL
        self._position = origin + offset
        return self._position

    def tell(self) -> int:
        return self._position


def open_container(data: bytes | memoryview, **options: str) -> Any:
    """`options` are the demuxer's."""
    options["format_whitelist"] = CONTAINERS
    opened = partial(av.open, mode="r", container_options=options, buffer_size=BUFFER_BYTES)
    try:
        return opened(_Source(data))
    except UnicodeDecodeError:  # a tag is not UTF-8. PyAV 19 neither minds that nor has this argument
        return opened(_Source(data), metadata_errors="ignore")


def first_decodable(streams: Iterable[Any]) -> Any | None:
    return next((stream for stream in streams if stream.codec_context), None)


def read_packets(stream: Any) -> Iterator[Any]:
    """Up to the file's end, or to where the demuxer can go no further."""
    for _ in range(MOST_ERRORS):
        try:
            for packet in stream.container.demux(stream):
                if packet.size:
                    yield packet
                elif packet.pos is None and packet.pts is None:  # PyAV's mark of the end
                    return
        except av.error.BlockingIOError:  # the demuxer is looking for the next packet's start
            continue
        except av.FFmpegError:
            return
        return


def decode_packets(stream: Any, packets: Iterable[Any]) -> Iterator[Any]:
    """Damaged packets are left out. The decoder's error is raised only if they are all there is, or too many."""
    failure = None
    failures = 0
    decoded = False
    for packet in chain(packets, [None]):  # None drains the decoder
        try:
            frames = stream.codec_context.decode(packet)
        except av.FFmpegError as error:
            failure = error
            failures += 1
            if failures > MOST_ERRORS:
                raise
            continue
        decoded = decoded or bool(frames)
        yield from frames
    if failure and not decoded:
        raise failure
