"""Small files that would decode to gigabytes, against the default limits and under a cap on memory."""

import io
import struct
import zlib

import av
import numpy as np
import pytest
import soundfile

from omnitriton.client import Client, OmnitritonError
from support import files
from support.launches import memory_capped


def huge_picture():
    """A PNG whose header says 60,000 by 60,000."""
    png = bytearray(files.picture(files.pixels(0)))
    png[16:24] = struct.pack(">II", 60_000, 60_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    return bytes(png)


def long_silence(kind):
    """Thirty hours at ten samples a second, which is 7 GB at the model's rate."""
    soundfile.write(file := io.BytesIO(), np.zeros(30 * 36_000, np.int16), 10, format=kind)
    return file.getvalue()


def huge_video():
    with av.open(file := io.BytesIO(), "w", "mov") as container:
        stream = container.add_stream("png", 1, width=8000, height=8000, pix_fmt="monob")
        container.mux([*stream.encode(av.VideoFrame(8000, 8000, "monob")), *stream.encode(None)])
    return file.getvalue()


@pytest.mark.parametrize(
    ("field", "make", "error"),
    [
        ("image", huge_picture, "3600000000 pixels"),
        ("audio", lambda: long_silence("FLAC"), "the limit is 3600 seconds"),
        ("audio", lambda: long_silence("WAV"), "the limit is 3600 seconds"),
        ("video", huge_video, "8000x8000 is too large"),
        ("messages", lambda: [{"role": "user", "content": "[" * 10**6 + "]"}], "1000001 characters"),
    ],
)
def test_a_bomb_is_refused_by_its_limit(omni, field, make, error):
    capped = memory_capped(omni)
    with capped, Client(omni.url, timeout=60) as client, pytest.raises(OmnitritonError, match=f"{field}: .*{error}"):
        client.chat(**{field: make()}).result()
