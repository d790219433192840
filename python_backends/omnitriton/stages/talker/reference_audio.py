"""Reads, caches and encodes the clips that voices are cloned from, beside the talker's steps."""

import hashlib
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from omnitriton.media.audio import LONGEST_REFERENCE, SHORTEST_REFERENCE, clip_samples, read_reference
from omnitriton.media.voice_store import Clip, VoiceStore
from omnitriton.ops.device import Device
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Speech
from omnitriton.protocol.topology import SAMPLE_RATE
from omnitriton.stages.cache import ContentCache
from omnitriton.stages.side_threads import SideThreads
from omnitriton.stages.worker import Port

CACHE_BYTES = 64 << 20
MOST_WAITING = 32  # decoded clips, of up to 6 MB each
READERS = 4  # threads
LONGEST = LONGEST_REFERENCE + 0.5  # seconds: lossy formats pad a clip
PADDED_SECONDS = (2, 3, 4, 5, 6, 8, 10, 12, 15, 19, 24, 31)


class Encoding(Protocol):
    @property
    def nbytes(self) -> int: ...


E = TypeVar("E", bound=Encoding)


class ClipEncoder(Protocol[E]):
    """A family's model of clips. A clip is float32 samples, of `SHORTEST_REFERENCE` to `LONGEST` seconds."""

    def choose(self, lengths: list[int]) -> list[int]:
        """Which of the clips that wait, oldest first, make up the next batch. The oldest is always one."""

    def encode(self, clips: list[np.ndarray]) -> list[E]: ...


class SerialClipEncoder(Generic[E]):
    """A `ClipEncoder` that takes one clip at a time, with no graph.

    A GPU's libraries plan afresh for each new length, which takes several times as long as the work. So a causal
    encoder is given `padded` clips, whose few lengths `ReferenceAudio.warm_up` has shown them.
    """

    def __init__(self, device: Device, sample_rate: int, hop: int) -> None:
        self.device = device
        self.sample_rate = sample_rate
        self.hop = hop

    def padded(self, clip: np.ndarray) -> Tensor:
        """On the device, in float32, with zeros after it up to whole hops."""
        length = len(clip)
        if self.device.queues:
            length = next(
                (each for seconds in PADDED_SECONDS if (each := seconds * self.sample_rate) >= length), length
            )
        return torch.from_numpy(np.pad(clip, (0, length + -length % self.hop - len(clip)))).to(self.device.place)

    def choose(self, lengths: list[int]) -> list[int]:
        return [0]

    def encode(self, clips: list[np.ndarray]) -> list[E]:
        return [*map(self.encode_one, clips)]

    def encode_one(self, clip: np.ndarray) -> E:
        raise NotImplementedError


class _Request(NamedTuple):
    port: Port
    speech: Speech
    voice: str
    then: Callable[[Any, str], None]
    transcript: str = ""  # once its clip has been read

    def answer(self, encoding: Encoding) -> None:
        self.port.run(partial(self.then, encoding, self.transcript))


@dataclass
class _Pending:
    digest: bytes
    samples: np.ndarray
    requests: list[_Request]


class ReferenceAudio(Generic[E]):
    """Owns the cache, the clips that wait, and the threads, so that no stream's step waits for a clip.

    Reader threads decode clips and answer from the cache. They never wait for the one encoder thread, which has its own
    stream on the device and takes what is waiting in batches. Clips are known by a digest of their samples, so a
    replaced voice is never mistaken for the old. When too many wait, a request keeps only its file, to be read again.
    """

    def __init__(
        self,
        encoder: ClipEncoder[E],
        store: VoiceStore,
        device: Device,
        silence: float = 0,
        sample_rate: int = SAMPLE_RATE,
    ) -> None:
        """`silence` is the seconds of it that follow a clip which the talker carries on from."""
        self._silence = round(silence * sample_rate)
        self._sample_rate = sample_rate
        self.encoded = 0
        self._encoder = encoder
        self._store = store
        self._lock = threading.Lock()  # over the next three
        self._cache = ContentCache[E](CACHE_BYTES, lambda encoding: encoding.nbytes)
        self._pending: dict[bytes, _Pending] = {}  # oldest first, with those being encoded
        self._overflow: deque[_Request] = deque()
        self._readers = SideThreads("clip-reader", READERS)
        self._encoder_thread = SideThreads("clip-encoder", device=device)
        self.warm_up(2)

    def warm_up(self, seconds: float) -> None:
        noise = np.random.default_rng(0).random(int(seconds * self._sample_rate), np.float32)
        self._encoder_thread.submit(self._encoder.encode, [noise]).result()

    def submit(self, port: Port, speech: Speech, voice: str, then: Callable[[E, str], None]) -> None:
        """One of the threads here calls `then` with the clip's encoding and transcript, or fails the stream."""
        self._readers.submit_for(port, partial(self._read, _Request(port, speech, voice, then)))

    def _read(self, request: _Request, again: bool = False) -> None:
        clip = self._load(request)
        request = request._replace(transcript=clip.text or "")
        pauses = bool(clip.text and self._silence)  # or its last sound would run on into the speech
        digest = hashlib.sha256(clip.samples).digest() + f"{clip.sample_rate} {pauses}".encode()
        with self._lock:
            encoding = self._cache.get(digest)
        if encoding is not None:
            return request.answer(encoding)
        samples = clip_samples(clip, self._sample_rate)
        room = max(0, int(LONGEST * self._sample_rate) - len(samples))
        samples = np.pad(samples, (0, pauses * min(self._silence, room)))
        with self._lock:  # it may have been encoded meanwhile
            encoding = self._cache.get(digest)
            if encoding is None:
                self._enqueue(request, digest, samples, again)
        if encoding is None:
            self._encoder_thread.submit(self._drain)
        else:
            request.answer(encoding)

    def _load(self, request: _Request) -> Clip:
        if request.speech.ref_audio:
            return read_reference(request.speech.ref_audio, request.speech.ref_text)
        clip = self._store.load(request.voice)
        if not SHORTEST_REFERENCE <= len(clip.samples) // 4 / clip.sample_rate <= LONGEST:
            raise RequestError("voice", f"the clip of {request.voice!r} is too short or long, so add the voice again")
        return clip

    def _enqueue(self, request: _Request, digest: bytes, samples: np.ndarray, again: bool) -> None:
        if digest in self._pending:
            self._pending[digest].requests.append(request)
        elif again or (not self._overflow and len(self._pending) < MOST_WAITING):
            self._pending[digest] = _Pending(digest, samples, [request])
        else:
            self._overflow.append(request)

    def _drain(self) -> None:
        """One batch in each task, so that a long queue is not taken for a stuck thread."""
        if waiting := self._still_wanted():
            chosen = self._encoder.choose([len(clip.samples) for clip in waiting])
            self._encode([waiting[at] for at in chosen])
        elif requests := self._take_overflow():
            wait([self._readers.submit_for(each.port, partial(self._read, each, again=True)) for each in requests])
        else:
            return
        self._encoder_thread.submit(self._drain)

    def _still_wanted(self) -> list[_Pending]:
        with self._lock:
            for clip in list(self._pending.values()):
                if all(request.port.closed for request in clip.requests):
                    del self._pending[clip.digest]
            return list(self._pending.values())

    def _take_overflow(self) -> list[_Request]:
        with self._lock:
            return [self._overflow.popleft() for _ in range(min(len(self._overflow), MOST_WAITING))]

    def _encode(self, batch: list[_Pending]) -> None:
        try:
            encodings = self._encoder.encode([clip.samples for clip in batch])
        except Exception as error:
            if len(batch) == 1:
                self._fail(batch[0], error)
            else:  # to find the one at fault
                for clip in batch:
                    self._encode([clip])
            return
        with self._lock:
            self.encoded += len(batch)
            for clip, encoding in zip(batch, encodings, strict=True):
                self._cache.put(clip.digest, encoding)
                del self._pending[clip.digest]
        for clip, encoding in zip(batch, encodings, strict=True):
            for request in clip.requests:
                request.answer(encoding)

    def _fail(self, clip: _Pending, error: Exception) -> None:
        with self._lock:
            del self._pending[clip.digest]
        for request in clip.requests:
            with request.port.guard():
                raise error
