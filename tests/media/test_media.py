"""Files as people save them."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from omnitriton.media.audio import read_audio
from omnitriton.media.image import read_image
from omnitriton.media.video import read_video
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.fields import file_bytes
from omnitriton.protocol.messages import Attachment
from tests.support import files

PIXELS = files.pixels(0)


def picture(data):
    return np.asarray(read_image(Attachment("image", data, "image")))


def test_a_rotated_photo_is_read_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(picture(files.picture(np.rot90(PIXELS), exif=exif)), PIXELS)


@pytest.mark.parametrize(
    ("mode", "kind"), [("RGBA", "PNG"), ("CMYK", "TIFF"), ("RGB", "BMP"), ("L", "PNG"), ("P", "GIF")]
)
def test_every_pixel_mode_is_read(mode, kind):
    image = Image.fromarray(PIXELS).convert(mode)
    assert np.array_equal(picture(files.picture(image, kind)), image.convert("RGB"))


def test_sixteen_bits_are_scaled_and_transparency_is_white():
    assert picture(files.picture(np.full((8, 8), 0x8000, np.uint16))).max() == 128
    assert picture(files.picture(Image.new("RGBA", (8, 8)))).min() == 255


@pytest.mark.parametrize(("count", "fps", "kept"), [(1, 25, 2), (30, 30, 4), (125, 25, 10), (300, 2, 64)])
def test_a_video_is_sampled_evenly_from_end_to_end(count, fps, kept):
    frames = [np.full((16, 16, 3), at % 256, np.uint8) for at in range(count)]
    video = read_video(Attachment("video", files.video(frames, fps), "video"))
    assert video.frames[:, 0, 0, 0].tolist() == (np.linspace(0, count - 1, kept).round() % 256).tolist()
    assert count == 1 or video.fps == pytest.approx(kept * fps / count, rel=0.01)


def test_base64_may_be_wrapped_or_a_data_url():
    data = files.wav(files.chirp(0.1))
    wrapped = io.BytesIO()
    base64.encode(io.BytesIO(data), wrapped)
    url = b"data:audio/webm;codecs=opus;base64," + base64.b64encode(data)
    assert file_bytes(wrapped.getvalue()) == file_bytes(url) == file_bytes(data) == data


def test_a_playlist_cannot_make_the_server_read_another_file(tmp_path, monkeypatch):
    (tmp_path / "other.wav").write_bytes(files.wav(files.chirp(1)))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RequestError, match="audio: the file is damaged, or is not WAV"):
        read_audio(Attachment("audio", b"ffconcat version 1.0\nfile other.wav\n", "audio"), 16_000)
