"""The talker stage of families that speak in codes: passages, frame limits, and chunks paced to the listener."""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from omnitriton.engine.engine import Engine
from omnitriton.engine.generation import STOP_TOKEN, Generation, Injection, draw_settings
from omnitriton.engine.model import Model
from omnitriton.engine.sequence import Row
from omnitriton.families.generating import GeneratingJob, GeneratingWorker, check_fits
from omnitriton.families.playback import Pace, Playback
from omnitriton.families.script import Script
from omnitriton.messages import Array, Body, Close, Decoding, Frames, Progress, Text
from omnitriton.parameters import LARGEST, Parameters, Sampling
from omnitriton.worker import Port

# A talker now and then misses its stop. Usual speech takes 0.8 frames a letter; slow speech must still fit.
BUDGET_FRAMES, BUDGET_PER_LETTER = 40, 2.5
LONG_QUEUE = 24  # streams that wait for a place

Codes = list[list[int]]
M = TypeVar("M", bound=Model)


class Manner(NamedTuple):
    """What a family's talker does unless a request says otherwise."""

    talker: Sampling
    predictor: Sampling
    end_of_text: int
    padding: int  # the text token once the text has run out
    fewest_frames: int = 0
    samples_per_frame: int = 1  # a request's limits and usage count frames of 80 ms, whatever the talker's rate


class Opening(NamedTuple):
    rows: list[Row]
    positions: np.ndarray | None = None
    injections: tuple[Injection, ...] = ()
    vectors: dict[int, bytes] | None = None  # these two as in `Generation`
    history: tuple[int, ...] = ()


class Casting:
    """Who speaks, as the rows that open each passage."""

    priming: Codes | None = None  # frames that the codec hears first, and does not play

    def opening(self, text: deque[int], ended: bool) -> Opening | None:
        """Takes the tokens that belong in the prompt off `text`. None if it needs more of them."""
        raise NotImplementedError

    def decoding(self, parameters: Parameters) -> Decoding:
        """What opens the stream in code2wav."""
        return Decoding(speed=parameters.speed, unplayed=len(self.priming or ()))

    def remember(self, tokens: list[int], codes: Codes) -> None:
        """A passage has been spoken to its end."""


class TalkerWorker(GeneratingWorker, Generic[M]):
    def __init__(self, engine: Engine, model: M, manner: Manner) -> None:
        super().__init__(engine)
        self.model, self.manner, self.runaways = model, manner, 0
        self.stops = set((model.bans == STOP_TOKEN).nonzero()[:, 0].tolist())
        self._pace = Pace()

    def step(self) -> bool:
        """When a card can carry no more in real time, new streams wait. A CPU may not carry even one."""
        started = time.monotonic()
        if (worked := super().step()) and self.model.device.is_cuda:
            self._pace.add(time.monotonic() - started)
            self.engine.crowded = self._pace.crowded
        return worked

    def counters(self) -> dict[str, int]:
        return super().counters() | {"runaways": self.runaways}


@dataclass
class _Passage:
    tokens: list[int] = field(default_factory=list)
    unread: deque[int] = field(default_factory=deque)  # with the end-of-text token, once it has ended
    codes: Codes = field(default_factory=list)
    weight: int = 0
    speakable: bool = False
    ended: bool = False


class Utterance(GeneratingJob):
    """When the text lags, this waits: padding it would tell the talker that the text is over."""

    def __init__(self, worker: TalkerWorker, port: Port, script: Script, parameters: Parameters, source: str) -> None:
        super().__init__(worker, port)
        self._worker, self._script, self._parameters, self._source = worker, script, parameters, source
        self._limits, self._playback = parameters.talker, Playback(parameters.speed)
        self._casting: Casting | None = None
        self._decoding: Decoding | None = None  # it leaves with the first frames, which saves an envelope
        self._passage, self._unsent = _Passage(), Codes()
        self._passages = self._tokens = self._samples = 0
        self._rate = rate = worker.manner.samples_per_frame
        self._fewest, self._most = (self._limits.min_tokens or 0) * rate, (self._limits.max_tokens or LARGEST) * rate
        self._cut = False

    def cast(self, casting: Casting) -> None:
        """Lets it begin."""
        self._casting = casting
        self._decoding = casting.decoding(self._parameters)
        if casting.priming:
            self._forward(casting.priming)
        self._advance()

    def feed(self, body: Body) -> None:
        if isinstance(body, Text):
            self._script.add(body)
        elif isinstance(body, Close):
            self._script.close()
        self._advance()

    def take(self, generation: Generation, sample: list[int]) -> None:
        if sample[0] in self._worker.stops:
            return self._end_passage(cut=False)
        self._passage.codes.append(sample)
        self._unsent.append(sample)
        self._samples += 1
        if self._samples == self._most:
            self._cut = True
            self._end()
        elif (runaway := self._is_runaway()) or generation.samples == generation.max_samples:
            self._worker.runaways += runaway
            self._end_passage(cut=True)
        elif self._is_chunk(generation):
            self._flush()

    def _is_chunk(self, generation: Generation) -> bool:
        # While text is still coming, a busy thinker may be slow with it, so the listener needs more in hand.
        first = 1 if self._passage.ended else min(1 + (self.engine.running + 6) // 8, 4)
        if len(self._jobs) - self.engine.running > LONG_QUEUE:  # in an overload, every later chunk may be late
            first = 4
        stalled = not (self._passage.unread or self._passage.ended or generation.in_flight is not None)
        return self._playback.wants(len(self._unsent), first, stalled)

    def _is_runaway(self) -> bool:
        """A caller who gives `max_tokens` has set the limit."""
        passage = self._passage
        if self._limits.max_tokens or self._samples < self._fewest or not passage.ended:
            return False
        budget = BUDGET_FRAMES + BUDGET_PER_LETTER * max(passage.weight, len(passage.tokens))
        return len(passage.codes) >= budget * self._rate

    def _advance(self) -> None:
        if not self._casting:
            return
        self._read()
        passage = self._passage
        if self.generation:
            return
        if passage.speakable:
            if opening := self._casting.opening(passage.unread, passage.ended):
                self._begin(opening)
        elif self._script.exhausted:
            self._end()

    def _read(self) -> None:
        while not self._passage.ended and (piece := self._script.next()):
            passage = self._passage
            passage.tokens += piece.tokens
            passage.unread += piece.tokens + [self._worker.manner.end_of_text] * piece.ends
            passage.weight, passage.speakable = passage.weight + piece.weight, passage.speakable or piece.speakable
            passage.ended, self._tokens = piece.ends, self._tokens + len(piece.tokens)
            if passage.ended and not passage.speakable:
                self._passage = _Passage()

    def _begin(self, opening: Opening) -> None:
        check_fits(self._source, len(opening.rows), self.engine.context)
        manner, parameters = self._worker.manner, self._parameters
        samplers = {
            "talker": self._limits.over(manner.talker),
            "predictor": parameters.predictor.over(manner.predictor),
        }
        draws = [
            draw_settings(each, parameters.seed or 0, f"{name} {self._passages}") for name, each in samplers.items()
        ]
        more_follows = self._passage.ended and not self._script.exhausted
        owed = self.engine.context if self._limits.ignore_eos else self._fewest - self._samples
        generation = Generation(
            opening.rows,
            draws=np.stack(draws[: self._worker.model.samplers]),
            min_samples=max(manner.fewest_frames, 0 if more_follows else owed),
            max_samples=self._most - self._samples,
            cue=self._next_token,
            positions=opening.positions,
            injections=list(opening.injections),
            vectors=opening.vectors or {},
            history=list(opening.history),
        )
        self.start(generation, urgent=self._playback.started)

    def _next_token(self) -> int | None:
        if self._passage.unread:
            return self._passage.unread.popleft()
        return self._worker.manner.padding if self._passage.ended else None

    def _end_passage(self, cut: bool) -> None:
        """After a runaway the next passage is still spoken, and the request ends with `length`."""
        assert self._casting
        self._cut |= cut
        if not cut:
            self._casting.remember(self._passage.tokens, self._passage.codes)
        self.release()
        self._passage, self._passages = _Passage(), self._passages + 1
        self._flush()
        if self._script.progress is not None:
            self.port.reply(Progress(self._script.progress))
        if self._script.continues:
            self._advance()
        else:
            self._end()

    def _flush(self) -> None:
        if self._unsent:
            self._forward(self._unsent)
            self._playback.add_frames(len(self._unsent) / self._rate)
            self._unsent.clear()

    def _forward(self, frames: Codes) -> None:
        self._open_decoder()
        codes = np.array(frames, np.int16)
        self.port.forward(Frames(Array("int16", codes.shape, codes.tobytes())))

    def _open_decoder(self) -> None:
        if self._decoding:
            self.port.forward(self._decoding)
            self._decoding = None

    def _end(self) -> None:
        self._open_decoder()
        self._flush()
        self.port.finish("length" if self._cut else "stop", (self._tokens, -(-self._samples // self._rate)))
