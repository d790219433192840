"""HEIC for Pillow, decoded by pi-heif's libheif, which also turns it upright.

pi-heif's own plugin reads every metadata block, and crashes the process on one whose type is not UTF-8. This reads
none. It calls pi-heif 1.4 below its public interface; that is its final release.
"""

from typing import Any

import _pi_heif
from pi_heif.heif import BaseImage
from PIL import ImageFile

THREADS = 4  # for a photo's tiles


class HeicFile(ImageFile.ImageFile):
    format = "HEIC"

    def _open(self) -> None:
        assert self.fp
        # As eight-bit RGB, with padded rows, by any decoder, and within libheif's limits.
        images = _pi_heif.load_file(self.fp.read(), THREADS, True, False, False, True, "", False)
        primary = next((image for image in images if image is not None and image.primary), None)
        if primary is None:
            raise SyntaxError("it has no primary image")
        self._pending: BaseImage | None = BaseImage(primary)
        self._size = self._pending.size
        self._mode = self._pending.mode

    def load(self) -> Any:
        if self._pending:
            decoded = self._pending.to_pillow()
            self._pending = None
            self._size = decoded.size
            self.im = decoded.im
        return super().load()
