"""Small files that would decode to gigabytes, against the default limits and under a cap on memory."""

import io
import json
import struct
import zlib

import av
import numpy as np
import pytest
import soundfile
import tritonclient.grpc

from omnitriton.backends.fronts import parsing
from omnitriton.client import Client, OmnitritonError
from omnitriton.protocol.errors import RequestError
from tests.support import files
from tests.support.launches import memory_capped
from tests.support.servers import wait_for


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
        ("messages", lambda: [{"role": "user", "content": ""}] * 900_000, "over 500000 values"),
    ],
)
def test_a_bomb_is_refused_by_its_limit(omni, field, make, error):
    capped = memory_capped(omni)
    with capped, Client(omni.url, timeout=60) as client, pytest.raises(OmnitritonError, match=f"{field}: .*{error}"):
        client.chat(**{field: make()}).result()


TEXT = {"type": "text", "text": "a"}
CALL = {"function": {"name": "a"}}


def chat(**inputs):
    tensors = {name: [json.dumps(value).encode()] for name, value in inputs.items()}
    return parsing.chat(parsing.Inputs({"messages": [b'[{"role": "user", "content": "a"}]']} | tensors))


@pytest.mark.parametrize(
    ("field", "make", "limit"),
    [
        ("messages", lambda count: [{"role": "user", "content": [TEXT]}] * count, 20_000),
        ("messages", lambda count: [{"role": "user", "content": [TEXT] * count}], 1024),
        ("messages", lambda count: [{"role": "assistant", "content": "a", "tool_calls": [CALL] * count}], 1024),
        ("tools", lambda count: [CALL] * count, 1024),
    ],
)
def test_a_count_may_reach_its_limit_and_not_pass_it(field, make, limit):
    assert chat(**{field: make(limit)}).turns
    with pytest.raises(RequestError, match=f"{field}: .*{limit}"):
        chat(**{field: make(limit + 1)})


def test_files_are_counted_before_any_is_read():
    unreadable = {"type": "image_url", "image_url": "not a data URL"}
    with pytest.raises(RequestError, match=r"300 files.*max_media_files"):
        chat(messages=[{"role": "user", "content": [unreadable] * 300}])


def test_triton_counts_what_a_streaming_front_refuses_as_failed(omni):
    def counts():
        with tritonclient.grpc.InferenceServerClient(omni.url) as client:
            [model] = client.get_inference_statistics("speech").model_stats
        return np.array([model.inference_stats.success.count, model.inference_stats.fail.count])

    before = counts()
    for _ in range(50):
        with pytest.raises(OmnitritonError, match=r"^text_input: there is no text to speak$"):
            omni.client.speak(" ").result()
    assert len(omni.client.speak("Hi.", talker={"max_tokens": 2}).result().audio)
    wait_for(lambda: (counts() - before).tolist() == [1, 50], counts, seconds=10)
