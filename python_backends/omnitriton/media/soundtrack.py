"""A file's sound as FFmpeg's frames, through every recording that was joined to make it."""

import re
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Any

from omnitriton.media.container import decode_packets, first_decodable, open_container, read_packets
from omnitriton.media.files import blaming, check_seconds
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.lazy import lazy
from omnitriton.protocol.messages import Attachment

av = lazy("av")

MOST_PARTS = 2000  # each costs milliseconds to set up, however short it is
MOST_MISSES = 8  # places that look like a part's start, and give no sound
PADDING = re.compile(rb"\0{8,}")
OPENING_BYTES = 12
WAV_PACKET_BYTES = 1 << 16  # each packet waits for the GIL several times
OVERRUNNING = ("flac", "mov")  # these demuxers would decode the next part with this one's settings


def sound_frames(file: Attachment) -> Iterator[Any]:
    """Most demuxers stop where the first part ends. Then FFmpeg is given whatever opens as that part did."""
    start = _after_padding(file.data)
    with blaming(file, av.FFmpegError):
        end = yield from _part(file, start)
    first = file.data[start : start + OPENING_BYTES]
    opening = re.compile(re.escape(first[:4]) + b"...." + re.escape(first[8:]), re.DOTALL)  # their sizes may differ
    parts = 1
    misses = 0
    while misses < MOST_MISSES and (found := opening.search(file.data, max(start + 1, end))):
        start = found.start()
        parts += 1
        check_parts(file, parts)
        with suppress(av.FFmpegError):
            end = yield from _part(file, start)
        misses += end <= start


def check_parts(file: Attachment, parts: int) -> None:
    if parts > MOST_PARTS:
        raise RequestError(file.field, f"the sound has too many parts: the limit is {MOST_PARTS}")


def _after_padding(data: bytes) -> int:
    """Zeros are skipped, but for those few that belong to the header."""
    if padding := PADDING.match(data):
        for start in range(padding.end(), padding.end() - 4, -1):
            with suppress(av.FFmpegError), open_container(memoryview(data)[start:]) as container:
                if container.streams.audio:
                    return start
    return 0


def _part(file: Attachment, start: int, **options: str) -> Generator[Any, None, int]:
    """Returns where its last packet ends, or `start` if it has none."""
    end = start

    def packets(stream: Any) -> Iterator[Any]:
        nonlocal end
        for packet in read_packets(stream):
            end = max(end, start + (packet.pos or 0) + packet.size)
            yield packet

    with _open_part(file.data, start, options) as container:
        demuxer = container.format.name
        if demuxer in ("flac", "ogg"):  # tiny files, with exact headers
            check_seconds(file, (container.duration or 0) / av.time_base)
        if stream := first_decodable(container.streams.audio):
            yield from decode_packets(stream, packets(stream))
    if end == start and demuxer == "wav" and not options:  # a header that was never finalised says that nothing follows
        return (yield from _part(file, start, ignore_length="1"))
    return end


def _open_part(data: bytes, start: int, options: dict[str, str]) -> Any:
    """It is opened again if the demuxer that FFmpeg chose needs telling more."""
    container = open_container(memoryview(data)[start:], **options)
    if container.format.name == "wav":
        container.close()
        return open_container(memoryview(data)[start:], max_size=str(WAV_PACKET_BYTES), **options)
    if container.format.name.startswith(OVERRUNNING):
        stop = data.find(data[start : start + OPENING_BYTES], start + 1)
        if stop > 0:
            container.close()
            return open_container(memoryview(data)[start:stop])
    return container
