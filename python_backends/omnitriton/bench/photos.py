"""JPEG files that cost what a camera's do to send and decode: about two bits a pixel. No two are alike."""

import io
import random
from functools import cache

import numpy as np
from PIL import Image, ImageChops

QUALITY = 85
BLOB = 48  # pixels across a patch of one colour
GRAIN = 23  # grey levels. With the quality, it sets the file's size
MARK = 32  # pixels across the square of noise that is each photo's own


def photo(width: int, height: int, rng: random.Random) -> bytes:
    picture = ImageChops.offset(_scene(width, height), rng.randrange(width), rng.randrange(height))
    picture.paste(Image.frombytes("RGB", (MARK, MARK), rng.randbytes(3 * MARK * MARK)))
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=QUALITY)
    return file.getvalue()


@cache
def _scene(width: int, height: int) -> Image.Image:
    generator = np.random.default_rng(0)
    colours = generator.integers(0, 256 - GRAIN, (height // BLOB + 1, width // BLOB + 1, 3), np.uint8)
    blobs = Image.fromarray(colours).resize((width, height), Image.Resampling.BILINEAR)
    grain = Image.fromarray(generator.integers(0, GRAIN, (height, width), np.uint8))
    return ImageChops.add(blobs, grain.convert("RGB"))
