"""Photos and videos as phones, browsers and broken uploads leave them."""

import io
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from omnitriton.media.image import picture_size, read_image
from omnitriton.media.video import read_frames, read_video
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Attachment
from tests.support import files

HEIC = Path(__file__).parents[1] / "recorded" / "heic"
QUARTERS = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [0, 0, 0]]], np.uint8)
PHOTO = QUARTERS.repeat(32, 0).repeat(48, 1)
FILMS = {  # the muxer, the encoder and the muxer's options
    "mp4": ("mp4", "libx264", files.FRAGMENTS),
    "webm": ("webm", "libvpx", {"live": "1"}),
    "avi": ("avi", "mjpeg", {}),
    "ts": ("mpegts", "libx264", {}),
}


def seen(data):
    return np.asarray(read_image(Attachment("image", data, "image")))


def assert_quarters(pixels, expected):
    assert pixels.shape == PHOTO.shape
    np.testing.assert_allclose(pixels[16::32, 24::48].astype(int), expected, atol=6)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def film(kind, height=64, width=96):
    """Four seconds that brighten from 40 to 196."""
    muxer, encoder, options = FILMS[kind]
    with av.open(file := io.BytesIO(), "w", muxer, options=options) as container:
        stream = container.add_stream(encoder, 10, width=width, height=height)
        stream.pix_fmt = "yuvj420p" if encoder == "mjpeg" else "yuv420p"
        for at in range(40):
            pixels = files.pixels(at, height, width) // 8 + (24 + 4 * at)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode(None))
    return file.getvalue()


def watched(data):
    return read_video(Attachment("video", data, "video")).frames


@pytest.mark.parametrize(("name", "last"), [("rotated", 0), ("ten-bit", 0), ("alpha", 255)])
def test_a_heic_is_read_upright_and_on_white(name, last):
    expected = QUARTERS.copy()
    expected[1, 1] = last
    assert_quarters(seen((HEIC / f"{name}.heic").read_bytes()), expected)


def test_a_heic_with_damaged_metadata_does_not_crash_the_process():
    assert_quarters(seen((HEIC / "rotated.heic").read_bytes().replace(b"Exif", b"E\xe3if", 1)), QUARTERS)


def test_a_heic_may_have_the_brand_that_it_shares_with_avif():
    assert_quarters(seen((HEIC / "ten-bit.heic").read_bytes().replace(b"ftypheix", b"ftypmif1")), QUARTERS)


def test_an_avif_is_read_upright():
    assert_quarters(seen(files.picture(np.rot90(PHOTO), "AVIF", exif=turned(6))), QUARTERS)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_as_pillows(kind, orientation):
    data = files.picture(PHOTO, kind, exif=turned(orientation))
    assert np.array_equal(seen(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


def test_damaged_tags_do_not_spoil_a_picture():
    assert np.array_equal(seen(files.picture(PHOTO, exif=b"Exif\0\0not tags")), PHOTO)


def test_a_jpeg_that_was_cut_off_gives_what_is_there():
    data = files.picture(files.pixels(0, 256, 256), "JPEG")
    assert np.array_equal(seen(data[: len(data) * 9 // 10])[:192], seen(data)[:192])


def test_heic_and_avif_are_held_to_the_limit_and_refused_when_cut_off():
    for data in ((HEIC / "ten-bit.heic").read_bytes(), files.picture(PHOTO, "AVIF")):
        with pytest.raises(RequestError, match="96x64 is too large"):
            picture_size(Attachment("image", data, "image", max_pixels=6000))
        with pytest.raises(RequestError, match="image: the file is damaged"):
            seen(data[:-40])


@pytest.mark.parametrize("kind", FILMS)
def test_a_video_that_was_cut_off_gives_what_is_there(kind):
    data = film(kind)
    cut = data[: len(data) * 3 // 4]
    brightness = watched(cut).mean(axis=(1, 2, 3))
    assert brightness[0] == pytest.approx(40, abs=4)
    assert 110 < brightness[-1] < 175
    assert 20 < len(read_frames(Attachment("video", cut, "video"), 40, (32, 32))) < 35


def test_a_video_goes_on_after_a_damaged_frame():
    data = film("avi")
    start = data.index(b"\xff\xd8\xff", len(data) // 2)
    end = data.index(b"\xff\xd9", start)
    damaged = data[:start] + bytes(end - start) + data[end:]
    assert watched(damaged)[-1].mean() == pytest.approx(196, abs=4)


def test_a_video_that_changes_size_keeps_its_first():
    frames = watched(film("ts") + film("ts", 128, 192))
    assert frames.shape[1:] == (64, 96, 3)
    assert frames[-1].mean() == pytest.approx(196, abs=4)


@pytest.mark.parametrize("kind", FILMS)
def test_a_video_with_no_frame_is_refused(kind):
    with pytest.raises(RequestError, match=r"video: the file (is damaged|holds no video)"):
        watched(film(kind)[:400])


def test_a_fault_of_ours_is_not_blamed_on_the_file(monkeypatch):
    data = film("avi")
    monkeypatch.setattr(av, "open", lambda file: None)
    monkeypatch.setattr(Image, "open", lambda file: None)
    for read in (seen, watched):
        with pytest.raises(TypeError, match="unexpected keyword"):
            read(data)
