"""The sizes at which BAGEL takes a picture."""

from typing import NamedTuple

from PIL import Image

from omnitriton.media.image import picture_size, read_image
from omnitriton.protocol.messages import Attachment

MOST_PIXELS = 14 * 14 * 9 * 1024  # on the way, for a thin picture. It only changes how the sides are rounded

Size = tuple[int, int]


class Bounds(NamedTuple):
    """In pixels. If a picture cannot have both, its short side gives way."""

    longest: int
    shortest: int
    multiple: int

    def fit(self, size: Size) -> Size:
        size = self._scaled(size, max(min(self.longest / max(size), 1), self.shortest / min(size)))
        if size[0] * size[1] > MOST_PIXELS:
            size = self._scaled(size, MOST_PIXELS / (size[0] * size[1]))
        return self._scaled(size, self.longest / max(size)) if max(size) > self.longest else size

    def resize(self, picture: Image.Image) -> Image.Image:
        return picture.resize(self.fit(picture.size), Image.Resampling.BICUBIC)

    def _scaled(self, size: Size, scale: float) -> Size:
        width, height = (max(round(round(side * scale) / self.multiple), 1) * self.multiple for side in size)
        return width, height


FOR_VAE = Bounds(1024, 512, 16)
FOR_VIT = Bounds(980, 224, 14)
LOW_DETAIL = Bounds(504, 224, 14)


def read_picture(file: Attachment) -> Image.Image:
    """At the size of its edit, which is also what the vision encoder's is made from."""
    return FOR_VAE.resize(read_image(file, FOR_VAE.fit(picture_size(file))))
