"""How a request's files reach the encoder. A large one goes in shared memory. A conversation comes whole with every
turn, and its earlier files are not sent at all.
"""

import hashlib
import re
from collections import OrderedDict
from typing import NamedTuple

from msgspec.structs import replace

from omnitriton.backends.fronts import limits
from omnitriton.backends.transport.envelopes import ENVELOPE_BYTES
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.fields import file_bytes
from omnitriton.protocol.messages import Attachment, MediaKind
from omnitriton.protocol.shared_memory import SharedFile

REMEMBERED = 16_384  # files
REFERENCE = re.compile(rb"sha256:([0-9a-f]{64})")  # in place of a file that its caller has sent before
NOT_HELD = "the server does not hold a file that was named by its digest: send it whole"
LARGE = ENVELOPE_BYTES // 2


class SentFile(NamedTuple):
    digest: bytes
    pixels: int


class SentFiles(OrderedDict[tuple[MediaKind, bytes], SentFile]):
    """A front's latest files, by the digest of the form that they came in, which may be base64.

    It is only a guess at what the encoder holds. For any that it lacks, the encoder asks.
    """


class RequestFiles:
    """Owns one request's shared memory and left-out files, for as long as the encoder has the stream. Triton's request
    thread fills it, and the front's reply thread reads it.
    """

    def __init__(self, sent: SentFiles | None = None) -> None:
        self.pixels: dict[bytes, int] = {}  # these two are by digest
        self._left_out: dict[bytes, bytes] = {}
        self._shared: list[SharedFile] = []
        self._sent = sent

    def attach(self, kind: MediaKind, value: bytes, field: str) -> Attachment:
        if self._sent is None:
            return self._share(Attachment(kind, file_bytes(value), field))
        named = REFERENCE.fullmatch(value)
        key = kind, bytes.fromhex(named[1].decode()) if named else hashlib.sha256(value).digest()
        data = b""
        if key in self._sent:
            self._sent.move_to_end(key)
            if not named:
                self._left_out[self._sent[key].digest] = value
        elif named:
            raise RequestError(field, NOT_HELD)
        else:
            data = file_bytes(value)
            digest = key[1] if data is value else hashlib.sha256(data).digest()
            self._sent[key] = SentFile(digest, limits.pixels(Attachment(kind, data, field)))
        digest, pixels = self._sent[key]
        self.pixels[digest] = pixels
        if len(self._sent) > REMEMBERED:
            self._sent.popitem(last=False)
        return self._share(Attachment(kind, data, field, digest=digest))

    def left_out(self, digest: bytes) -> bytes:
        if digest not in self._left_out:
            raise RequestError("messages", NOT_HELD)
        return file_bytes(self._left_out[digest])

    def _share(self, file: Attachment) -> Attachment:
        if len(file.data) < LARGE:
            return file
        shared = SharedFile(len(file.data))
        self._shared.append(shared)
        shared.write(memoryview(file.data))
        return replace(file, data=b"", shared=shared.place)
