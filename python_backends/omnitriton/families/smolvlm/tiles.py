"""A picture as SmolVLM reads it: a grid of square tiles, and then the whole of it in one."""

import math
from typing import Any, NamedTuple

import numpy as np

from omnitriton.media.image import read_image
from omnitriton.protocol.messages import Attachment

IMAGE = "<image>"  # in a template, a picture; in its markup, a tile
BORDER = "<fake_token_around_image>"


class Tiles(NamedTuple):
    pixels: np.ndarray  # [tiles, side, side, 3] uint8
    markup: str


def cut_tiles(file: Attachment, processor: Any, pixel_budget: int) -> Tiles:
    """The checkpoint's processor scales a picture's longer side to a whole number of tiles, up or down."""
    picture = read_image(file)
    side = processor.max_image_size["longest_edge"]
    longest = processor.size["longest_edge"]
    if file.detail == "auto":
        allowed = math.sqrt(pixel_budget * max(picture.size) / min(picture.size))
        longest = min(longest, max(1, int(allowed / side)) * side)
    cut = processor(
        [[picture]],
        size={"longest_edge": longest},
        do_image_splitting=processor.do_image_splitting and file.detail != "low",
        do_rescale=False,
        do_normalize=False,
        do_pad=False,
        return_row_col_info=True,
        return_tensors="pt",
    )
    return Tiles(cut["pixel_values"][0].permute(0, 2, 3, 1).numpy(), _markup(cut["rows"][0][0], cut["cols"][0][0]))


def _markup(rows: int, columns: int) -> str:
    lines = [
        "".join(f"{BORDER}<row_{row + 1}_col_{column + 1}>{IMAGE}" for column in range(columns)) for row in range(rows)
    ]
    grid = "\n".join(lines) + "\n\n" if lines else ""
    return f"{grid}{BORDER}<global-img>{IMAGE}{BORDER}"
