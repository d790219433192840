"""What a front has yet to send. Each send is a blocking round trip, so under load their order and number matter."""

import heapq
from itertools import count

from omnitriton.protocol.messages import Audio, Body, Text


class Backlog:
    """The stream whose listener runs dry first comes first, with its waiting audio or text joined into one chunk."""

    def __init__(self) -> None:
        self._held: dict[str, list[tuple[str, Body]]] = {}
        self._order: list[tuple[float, int, str]] = []
        self._arrivals = count()

    def __bool__(self) -> bool:
        return bool(self._held)

    def add(self, stream: str, stage: str, body: Body, due: float) -> None:
        held = self._held.setdefault(stream, [])
        if not held:
            heapq.heappush(self._order, (due, next(self._arrivals), stream))
        elif isinstance(body, Audio) and isinstance(earlier := held[-1][1], Audio):
            body = Audio(earlier.pcm + body.pcm)
            held.pop()
        elif isinstance(body, Text) and isinstance(earlier := held[-1][1], Text):
            body = Text(earlier.text + body.text, logprobs=earlier.logprobs + body.logprobs)
            held.pop()
        held.append((stage, body))

    def take(self) -> tuple[str, list[tuple[str, Body]]]:
        stream = heapq.heappop(self._order)[2]
        return stream, self._held.pop(stream)
