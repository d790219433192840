"""Picture files to upright pixels."""

import io
import struct
from contextlib import suppress

import numpy as np
from msgspec.structs import replace
from PIL import ExifTags, Image, ImageOps, JpegImagePlugin

from omnitriton.media.files import blaming, check_pixels
from omnitriton.protocol.lazy import lazy
from omnitriton.protocol.messages import Attachment

HeicFile = lazy("omnitriton.media.heic:HeicFile")

PICTURES = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
# Pillow's plugins have no error class of their own, so only calls into them may be guarded by these.
DECODER_ERRORS = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, OverflowError, struct.error)
END_OF_JPEG = b"\xff\xd9"
UPRIGHT = {  # by EXIF orientation. `ImageOps.exif_transpose` also rewrites the tags, and fails on odd ones
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Image.MAX_IMAGE_PIXELS = None  # `max_input_pixels` takes the place of Pillow's own limit


def open_picture(file: Attachment) -> Image.Image:
    """Reads its header only."""
    with blaming(file, *DECODER_ERRORS):
        with suppress(Image.UnidentifiedImageError):
            return Image.open(io.BytesIO(file.data), formats=PICTURES)
        return HeicFile(io.BytesIO(file.data))


def picture_size(file: Attachment) -> tuple[int, int]:
    """Width and height as they are stored, which may be on its side."""
    size = open_picture(file).size
    check_pixels(file, *size, file.max_pixels)
    return size


def read_image(file: Attachment, enough: tuple[int, int] | None = None) -> Image.Image:
    """Upright RGB, with white behind whatever is transparent.

    `enough` is a stored size that it will be scaled down to. A JPEG decodes much faster at a half or less.
    """
    picture = _read_picture(file, enough)
    if picture.mode == "RGB":
        return picture
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")


def read_mask(file: Attachment) -> Image.Image:
    """Grey, and white where a picture is to be inpainted: the file's transparent part, or if it has none, its white."""
    picture = _read_picture(file).convert("RGBA")
    clear = ImageOps.invert(picture.getchannel("A"))
    return clear if clear.getbbox() else picture.convert("L")


def _read_picture(file: Attachment, enough: tuple[int, int] | None = None) -> Image.Image:
    """RGB, or RGBA if any of it may be transparent."""
    picture = open_picture(file)
    check_pixels(file, *picture.size, file.max_pixels)
    if isinstance(picture, JpegImagePlugin.JpegImageFile) and not file.data.endswith(END_OF_JPEG):
        picture = open_picture(replace(file, data=file.data + END_OF_JPEG))  # then libjpeg gives what there is
    picture.draft(None, enough)
    with blaming(file, *DECODER_ERRORS):
        picture.load()
    picture = _upright(picture)
    if picture.mode.startswith("I;16"):  # Pillow would clip these to white
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    mode = "RGBA" if picture.has_transparency_data else "RGB"
    with blaming(file, ValueError):  # a palette or a colour space that Pillow cannot convert
        return picture if picture.mode == mode else picture.convert(mode)


def _upright(picture: Image.Image) -> Image.Image:
    orientation = 1
    with suppress(*DECODER_ERRORS):  # damaged tags do not spoil the pixels
        orientation = picture.getexif().get(ExifTags.Base.Orientation, 1)
    return picture.transpose(UPRIGHT[orientation]) if orientation in UPRIGHT else picture
