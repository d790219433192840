"""The four stages in one process, stepped in turn, with every message on show. For tests and numerical checks."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from omnitriton.backends.stage.stage_loop import StageLoop
from omnitriton.backends.transport.envelopes import Assembler, pack
from omnitriton.protocol.messages import Abort, Audio, Body, Done, Failed, Frames, Message, Open, Speech, Text
from omnitriton.protocol.topology import FRONT
from omnitriton.stages.worker import Worker


@dataclass
class Trace:
    """All that the stages sent for one stream."""

    sent: list[tuple[str, str, Body]] = field(default_factory=list)  # source, destination, body

    def bodies(self, kind: type, to: str) -> list:
        return [body for _, destination, body in self.sent if destination == to and isinstance(body, kind)]

    @property
    def ended(self) -> bool:
        return bool(self.bodies(Failed, FRONT)) or any(done.last for done in self.bodies(Done, FRONT))

    @property
    def text(self) -> str:
        return "".join(body.text for body in self.bodies(Text, FRONT))

    @property
    def tokens(self) -> list[int]:
        return [token for body in self.bodies(Text, "talker") for token in body.tokens]

    @property
    def codes(self) -> list[list[int]]:
        chunks = [body.frames for body in self.bodies(Frames, "code2wav")]
        return [row for chunk in chunks for row in np.frombuffer(chunk.data, np.int16).reshape(chunk.shape).tolist()]

    @property
    def audio(self) -> np.ndarray:
        return np.frombuffer(b"".join(body.pcm for body in self.bodies(Audio, FRONT)), np.int16)


class LocalChain:
    def __init__(self, workers: dict[str, Worker]) -> None:
        self.workers = workers
        self.loops = {stage: StageLoop(stage, worker, self._route) for stage, worker in workers.items()}
        self._traces: dict[str, Trace] = defaultdict(Trace)
        self._assembler = Assembler()
        self._names = map(str, count())

    def start(self, opening: Open, stage: str | None = None) -> tuple[str, Trace]:
        stream = next(self._names)
        self.send(stream, stage or ("talker" if isinstance(opening, Speech) else "encoder"), opening)
        return stream, self._traces[stream]

    def send(self, stream: str, stage: str, body: Body) -> None:
        self.loops[stage].deliver("local", pack(FRONT, stage, stream, body))

    def abort(self, stream: str) -> None:
        self.send(stream, next(iter(self.loops)), Abort())

    def turn(self) -> bool:
        return any([host.turn() for host in self.loops.values()])  # noqa: C419 (every host takes its turn)

    def settle(self) -> None:
        """Steps until no stage has anything left to do."""
        while self.turn() or self._waiting():
            time.sleep(0)
        while self.turn():
            pass

    def run(self, *openings: Open) -> list[Trace]:
        traces = [self.start(opening)[1] for opening in openings]
        self.settle()
        if failures := [body.message for trace in traces for body in trace.bodies(Failed, FRONT)]:
            raise RuntimeError(failures[0])
        return traces

    def _waiting(self) -> bool:
        """The encoder's threads may be at work, or the thinker at rest."""
        encoding = "encoder" in self.loops and bool(self.loops["encoder"].streams)
        return encoding or ("thinker" in self.workers and self.workers["thinker"].patience() is not None)

    def _route(self, owner: str, messages: list[Message]) -> None:
        for message in messages:
            if (body := self._assembler.add(message)) is not None:
                self._traces[message.stream].sent.append((message.source, message.to, body))
        if messages[0].to in self.loops:
            self.loops[messages[0].to].deliver(owner, messages)
