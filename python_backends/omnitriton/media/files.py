"""What the readers of all media share: limits, and what is said of a bad file."""

from collections.abc import Iterator
from contextlib import contextmanager

from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Attachment

EXPECTED = {
    "audio": "WAV, MP3, M4A, FLAC, Ogg or WebM: no sound could be decoded",
    "image": "PNG, JPEG, HEIC, AVIF, WebP, GIF, BMP or TIFF",
    "video": "MP4, MOV, WebM, MKV or AVI",
}


def damaged(file: Attachment) -> RequestError:
    return RequestError(file.field, f"the file is damaged, or is not {EXPECTED[file.kind]}")


@contextmanager
def blaming(file: Attachment, *errors: type[Exception]) -> Iterator[None]:
    """`errors` are those by which a decoder rejects a file. Any other is a fault of ours, and passes."""
    try:
        yield
    except errors as error:
        raise damaged(file) from error


def check_seconds(file: Attachment, seconds: float) -> None:
    if seconds > file.max_seconds:
        kind = "sound" if file.kind == "audio" else "video"
        raise RequestError(file.field, f"the {kind} is too long: the limit is {int(file.max_seconds)} seconds")


def check_pixels(file: Attachment, width: int, height: int, limit: int) -> None:
    if width * height > limit:
        raise RequestError(file.field, f"{width}x{height} is too large: the limit is {limit} pixels")
