"""The talker stage of families that speak in codes: passages, frame limits, and chunks paced to the listener."""

import math
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar, cast

import numpy as np
from msgspec.structs import replace

from omnitriton.engine.engine import Engine
from omnitriton.engine.generation import STOP_TOKEN, Generation, pack_sampling
from omnitriton.engine.model import Model
from omnitriton.protocol.messages import Array, Body, Code2WavRequest, Frames, Progress, Silence
from omnitriton.protocol.parameters import LARGEST, Parameters, Sampling
from omnitriton.protocol.topology import FRAME_SECONDS
from omnitriton.stages.autoregressive import AutoregressiveJob, AutoregressiveWorker, check_fits
from omnitriton.stages.playback import Pace, Playback, first_chunk
from omnitriton.stages.talker.prompt import Codes, PromptBuilder, TalkerPrompt
from omnitriton.stages.talker.text_source import TextSource
from omnitriton.stages.worker import Port

# A talker now and then misses its stop. Usual speech takes 0.8 frames a letter; slow speech must still fit.
BUDGET_FRAMES = 40
BUDGET_PER_LETTER = 2.5
SAFE_LEAD = 4.0  # seconds that a listener must have in hand for a passage to be kept back whole
LONG_QUEUE = 24  # streams that wait for a place
FEW_STREAMS = 16  # that may stand still for a new one's first frame. With more, the card's time is better spent
CODEC_HEAD_START = 0.001  # seconds in which the codec can queue a first frame

M = TypeVar("M", bound=Model)


def frame_budget(letters: int) -> float:
    """The most frames of 80 ms that a passage may take."""
    return BUDGET_FRAMES + BUDGET_PER_LETTER * letters


class TalkerDefaults(NamedTuple):
    """What a family's talker does unless a request says otherwise."""

    talker: Sampling
    predictor: Sampling
    end_of_text: int
    padding: int  # the text token once the text has run out
    frame_seconds: float  # of one sample. A request's limits and usage count frames of 80 ms, whatever this is
    fewest_frames: int = 0
    stop_is_frame: bool = False  # the sample that stops a passage is also its last frame


class TalkerWorker(AutoregressiveWorker, Generic[M]):
    def __init__(self, engine: Engine, model: M, defaults: TalkerDefaults) -> None:
        super().__init__(engine)
        self.model = model
        self.defaults = defaults
        self.runaways = 0
        self.retries = 0
        self.stops = set((model.bans == STOP_TOKEN).nonzero()[:, 0].tolist())
        self.gives_way = False  # before its next step, to the codec
        self.rests = False  # while the decoder of every stream has enough to go on with
        self._pace = Pace()

    def step(self) -> bool:
        """When a GPU can carry no more in real time, new streams wait. A CPU may not carry even one."""
        if self.gives_way:
            self.gives_way = False
            time.sleep(CODEC_HEAD_START)
        self.rests = self.model.device.queues and all(cast(TalkerJob, job).is_ahead for job in self.jobs.values())
        started = time.monotonic()
        worked = super().step()
        if worked and self.model.device.is_cuda:
            self._pace.add(time.monotonic() - started)
            self.engine.crowded = self._pace.crowded
        return worked

    def varies(self, parameters: Parameters) -> bool:
        """Whether where a passage stops depends on the seed."""
        return bool(parameters.talker.over(self.defaults.talker).temperature)

    def to_array(self, samples: Codes) -> Array:
        """As code2wav takes them."""
        codes = np.array(samples, np.int16)
        return Array("int16", codes.shape, codes.tobytes())

    def counters(self) -> dict[str, int]:
        return super().counters() | {"runaways": self.runaways, "retries": self.retries}


@dataclass
class _Passage:
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    unread: deque[int] = field(default_factory=deque)  # with the end-of-text token, once it has ended
    codes: Codes = field(default_factory=list)
    weight: int = 0
    speakable: bool = False
    ended: bool = False
    pause: float = 0  # seconds after it
    retried: bool = False


class TalkerJob(AutoregressiveJob):
    """Owns a stream's text, its passage's generation and its unsent frames. The talker's engine thread runs it.

    When the text lags, this waits: padding it would tell the talker that the text is over.
    """

    first_chunk: int | None = None  # as in `TalkerRequest`

    def __init__(
        self, worker: TalkerWorker, port: Port, text_source: TextSource, parameters: Parameters, source: str
    ) -> None:
        super().__init__(worker, port)
        self._worker = worker
        self._text_source = text_source
        self._parameters = parameters
        self._source = source
        self._limits = parameters.talker
        self._playback = Playback(parameters.speed)
        self._prompt_builder: PromptBuilder | None = None
        self._code2wav_request: Code2WavRequest | None = None  # goes with the first frames, to save an envelope
        self._passage = _Passage()
        self._unsent: Codes = []
        self._forwarded = 0  # frames, with those that prime the decoder
        self._passages = 0
        self._tokens = 0
        self._samples = 0
        self._rate = FRAME_SECONDS / worker.defaults.frame_seconds
        self._fewest = round((self._limits.min_tokens or 0) * self._rate)
        self._most = max(1, round((self._limits.max_tokens or LARGEST) * self._rate))
        self._cut = False

    @property
    def is_ahead(self) -> bool:
        """Whether its decoder has said that it needs no more for now."""
        return False

    def set_prompt_builder(self, prompt_builder: PromptBuilder) -> None:
        """Lets it begin."""
        self._prompt_builder = prompt_builder
        request = prompt_builder.code2wav_request(self._parameters)
        self._code2wav_request = replace(request, trim_silence=self._parameters.trims)
        if prompt_builder.priming:
            self._forward(prompt_builder.priming)
        self._advance()

    def feed(self, body: Body) -> None:
        self._text_source.feed(body)
        self._advance()

    def take(self, generation: Generation, sample: list[int]) -> None:
        stops = sample[0] in self._worker.stops
        if stops and not self._worker.defaults.stop_is_frame:
            return self._end_passage(cut=False)
        self._passage.codes.append(sample)
        self._unsent.append(sample)
        self._samples += 1
        if stops:
            self._end_passage(cut=False)
        elif self._samples == self._most:
            self._cut = True
            self._end()
        elif (runaway := self._is_runaway()) and self._may_retry():
            self._retry()
        elif runaway or generation.samples == generation.max_samples:
            self._worker.runaways += runaway
            self._end_passage(cut=True)
        elif not self._keeps_passage() and self._is_chunk(generation):
            self._worker.gives_way |= generation.awaited and generation.samples == 1
            self._flush()

    def _may_retry(self) -> bool:
        """Whether none of the passage has been sent, and a second try could end otherwise."""
        passage = self._passage
        if passage.retried or not passage.ended or len(self._unsent) < len(passage.codes):
            return False
        return self._worker.varies(self._parameters) and not (self._limits.max_tokens or self._limits.ignore_eos)

    def _keeps_passage(self) -> bool:
        """What is kept back can still be tried again."""
        return (self._parameters.buffered or self._playback.lead > SAFE_LEAD) and self._may_retry()

    def _retry(self) -> None:
        passage = self._passage
        self.release()
        self._worker.retries += 1
        self._samples -= len(passage.codes)
        self._unsent.clear()
        passage.codes = []
        passage.unread = deque([*passage.tokens, self._worker.defaults.end_of_text])
        passage.retried = True
        self._advance()

    def _is_chunk(self, generation: Generation) -> bool:
        stalled = not (self._passage.unread or self._passage.ended or generation.in_flight is not None)
        first = 0 if self._playback.started else self._first_chunk()
        return self._playback.wants(len(self._unsent), first, stalled)

    def _first_chunk(self) -> int:
        if (
            len(self._jobs) - self.engine.running > LONG_QUEUE and self.engine.waiting > LONG_QUEUE
        ):  # in an overload, every later chunk may be late
            return 4
        if self._passage.ended:
            return 1
        return max(first_chunk(self.engine.running, paced=bool(self.first_chunk)), self.first_chunk or 1)

    def _is_runaway(self) -> bool:
        """A caller who gives `max_tokens` has set the limit."""
        passage = self._passage
        if self._limits.max_tokens or self._samples < self._fewest or not passage.ended:
            return False
        return len(passage.codes) >= frame_budget(max(passage.weight, len(passage.tokens))) * self._rate

    def _advance(self) -> None:
        if not self._prompt_builder:
            return
        self._read()
        passage = self._passage
        if self.generation:
            return
        if passage.speakable and self._samples == self._most:  # the last passage stopped at the very limit
            self._cut = True
            self._end()
        elif passage.speakable:
            if opening := self._prompt(self._prompt_builder):
                self._begin(opening)
        elif self._text_source.exhausted:
            self._end()

    def _prompt(self, prompt_builder: PromptBuilder) -> TalkerPrompt | None:
        return prompt_builder.build(self._passage.unread, self._passage.ended)

    def _read(self) -> None:
        while not self._passage.ended and (piece := self._text_source.next()):
            passage = self._passage
            passage.text += piece.text
            passage.tokens += piece.tokens
            passage.unread += piece.tokens + [self._worker.defaults.end_of_text] * piece.ends
            passage.weight += piece.weight
            passage.speakable = passage.speakable or piece.speakable
            passage.ended = piece.ends
            passage.pause = piece.pause
            self._tokens += len(piece.tokens)
            if passage.ended and not passage.speakable:
                self._pause(passage.pause)
                self._passage = _Passage()

    def _begin(self, opening: TalkerPrompt) -> None:
        check_fits(self._source, len(opening.rows), self.engine.context)
        defaults = self._worker.defaults
        parameters = self._parameters
        samplers = {
            "talker": self._limits.over(defaults.talker),
            "predictor": parameters.predictor.over(defaults.predictor),
        }
        attempt = f"{self._passages}{' again' * self._passage.retried}"
        sampler_rows = [
            pack_sampling(each, parameters.seed or 0, f"{name} {attempt}") for name, each in samplers.items()
        ]
        more_follows = self._passage.ended and not self._text_source.exhausted
        owed = self.engine.context if self._limits.ignore_eos else self._fewest - self._samples
        generation = Generation(
            opening.rows,
            sampler_rows=np.stack(sampler_rows[: self._worker.model.samplers]),
            min_samples=max(defaults.fewest_frames, 0 if more_follows else owed),
            max_samples=self._most - self._samples,
            conditioning=lambda: None if self._worker.rests else self._next_token(),
            positions=opening.positions,
            injections=list(opening.injections),
            vectors=opening.vectors or {},
            history=list(opening.history),
            awaited=self._is_awaited(),
        )
        self.start(generation, urgent=self._playback.started)

    def _is_awaited(self) -> bool:
        """Whether its listener is waiting for a first chunk of one frame, on a card with time to spare."""
        spare = self.engine.model.device.queues and len(self._jobs) < FEW_STREAMS
        return spare and not self._playback.started and not self._parameters.buffered and self._first_chunk() == 1

    def _next_token(self) -> int | None:
        if self._passage.unread:
            return self._passage.unread.popleft()
        return self._worker.defaults.padding if self._passage.ended else None

    def _end_passage(self, cut: bool) -> None:
        """After a runaway the next passage is still spoken, and the request ends with `length`."""
        assert self._prompt_builder
        self._cut |= cut
        if not cut:
            self._prompt_builder.remember(self._passage.tokens, self._passage.codes)
        self.release()
        self._flush()
        self._pause(self._passage.pause)
        self._passage = _Passage()
        self._passages += 1
        if self._text_source.progress is not None:
            self.port.reply(Progress(self._text_source.progress))
        if self._text_source.continues:
            self._advance()
        else:
            self._end()

    def _flush(self) -> None:
        if self._unsent:
            self._forward(self._unsent)
            self._playback.add_frames(len(self._unsent) / self._rate)
            self._unsent.clear()

    def _pause(self, seconds: float) -> None:
        if seconds:
            self._open_code2wav()
            self.port.forward(Silence(seconds))
            self._playback.add(seconds)

    def _forward(self, frames: Codes) -> None:
        self._open_code2wav()
        self._forwarded += len(frames)
        self.port.forward(Frames(self._worker.to_array(frames)))

    def _open_code2wav(self) -> None:
        if self._code2wav_request:
            self.port.forward(self._code2wav_request)
            self._code2wav_request = None

    def _end(self) -> None:
        self._open_code2wav()
        self._flush()
        self.port.finish("length" if self._cut else "stop", (self._tokens, math.ceil(self._samples / self._rate)))
