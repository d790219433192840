"""Bodies into envelopes of bounded size, and back. A large body goes in slices that take turns with other streams."""

from collections import deque

from omnitriton.protocol.messages import Body, Message, decode_body, encode
from omnitriton.protocol.parameters import SampleRate
from omnitriton.protocol.spans import TraceContext

ENVELOPE_BYTES = 1 << 20  # a larger envelope holds up every stream that shares it
SLICE_BYTES = 1 << 18
HEARTBEAT = 0.5  # seconds that an envelope waits at a stage before it leaves empty


def pack(
    source: str,
    to: str,
    stream: str,
    body: Body,
    trace: TraceContext | None = None,
    background: bool = False,
    sample_rate: SampleRate | None = None,
) -> list[Message]:
    payload = encode(body)
    header = trace, background, sample_rate
    return [
        Message(source, to, stream, payload[at : at + SLICE_BYTES], at + SLICE_BYTES < len(payload), *header)
        for at in range(0, len(payload), SLICE_BYTES)
    ]


class Outbox:
    """Messages that wait for an envelope. Each stream's order is kept. The owner does the locking."""

    def __init__(self) -> None:
        self._queues: dict[str, deque[Message]] = {}

    def __bool__(self) -> bool:
        return bool(self._queues)

    def put(self, messages: list[Message]) -> None:
        for message in messages:
            self._queues.setdefault(message.stream, deque()).append(message)

    def take(self) -> list[Message]:
        """One envelope's worth."""
        taken = []
        room = ENVELOPE_BYTES
        while self._queues and room > 0:
            stream = next(iter(self._queues))
            queue = self._queues.pop(stream)
            taken.append(queue.popleft())
            room -= len(taken[-1].payload)
            if queue:
                self._queues[stream] = queue
        return taken


class Assembler:
    """Joins slices."""

    def __init__(self) -> None:
        self._slices: dict[tuple[str, str], list[bytes]] = {}

    def add(self, message: Message) -> Body | None:
        """The body, once its last slice is here. Raises `msgspec.DecodeError` if it is malformed."""
        key = message.source, message.stream
        if message.more:
            self._slices.setdefault(key, []).append(message.payload)
            return None
        return decode_body(b"".join([*self._slices.pop(key, ()), message.payload]))
