"""Whisper's encoder stage: a recording's speech to a transcript, which is sent a window at a time."""

import io
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import soundfile
import torch
from msgspec.structs import replace

from omnitriton.families.whisper import Whisper, only_transcribes
from omnitriton.families.whisper.omissions import cuts_around_omissions
from omnitriton.families.whisper.revision import TextRelay
from omnitriton.families.whisper.segments import segments
from omnitriton.families.whisper.transcriber import Decoded, LanguageDetection, Options, Transcriber, whisper_need
from omnitriton.families.whisper.windows import SpeechWindow, WindowReader
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.memory import MemoryNeed
from omnitriton.media.audio import sound_seconds
from omnitriton.media.vad import FRAME, RATE
from omnitriton.ops.device import Device
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Attachment, Open, Progress, RecordingInfo, Text, TimedText, Transcription
from omnitriton.protocol.parameters import Sampling
from omnitriton.protocol.settings import Settings
from omnitriton.protocol.transcripts import Segment
from omnitriton.stages.cache import ContentCache
from omnitriton.stages.context import StageContext
from omnitriton.stages.encoder.languages import language_codes
from omnitriton.stages.encoder.pool import DecodePool, Slices
from omnitriton.stages.encoder.warm_up import run_alone
from omnitriton.stages.encoder.worker import EncoderJob, identified
from omnitriton.stages.tasks import resolve, wait
from omnitriton.stages.worker import Job, Port, Worker

POSITIONS_PER_SECOND = 50
ENTRY_BYTES = 1024  # that a cached transcript takes besides its words
TIMED_TOKEN_BYTES = 256
CONTEXT_PASSAGES = 8  # which fill a prompt
TRIES = 3  # at any stretch of speech: in its window, in a piece of that, and in a piece of the piece


class _Piece(NamedTuple):
    """A window, or a part of one."""

    window: SpeechWindow
    decoded: Decoded


class Passage(NamedTuple):
    """One window's part of a transcript."""

    text: str
    segments: list[Segment]


@dataclass
class Transcript:
    passages: list[Passage] = field(default_factory=list)
    language: str | None = None  # None if nobody speaks
    samples: int = 0
    tokens: int = 0
    cut: bool = False  # by a limit

    @property
    def text(self) -> str:
        return "".join(passage.text for passage in self.passages)

    @property
    def size(self) -> int:
        timed = any(passage.segments for passage in self.passages)
        return ENTRY_BYTES + 4 * len(self.text) + timed * TIMED_TOKEN_BYTES * self.tokens

    def add(self, decoded: Decoded, timed: list[Segment]) -> None:
        self.tokens += len(decoded.tokens)
        self.cut |= decoded.cut
        if not decoded.text:
            return
        if self.passages:
            self.passages.append(Passage(decoded.text, timed))
        else:
            self.passages.append(Passage(decoded.text.lstrip(), [*map(_unspaced, timed[:1]), *timed[1:]]))
            self.language = decoded.language


def _unspaced(segment: Segment) -> Segment:
    words = [replace(word, word=word.word.lstrip()) for word in segment.words[:1]]
    return replace(segment, text=segment.text.lstrip(), words=words + segment.words[1:])


Listener = Callable[[Transcript, SpeechWindow], None]  # is told of each window, in order, once it is in the transcript


class WhisperWorker(Worker):
    """Owns Whisper and the cache of transcripts. A request is a coroutine on the engine thread."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, pool: DecodePool) -> None:
        self._checkpoint = checkpoint
        self._pool = pool
        self._transcriber = Transcriber(checkpoint, settings)
        self.vocabulary = self._transcriber.vocabulary
        self._cache = ContentCache[Transcript](settings.encoder_cache_bytes, lambda transcript: transcript.size)
        self._transcribed = 0
        self._warm_up()

    def open(self, port: Port, opening: Open) -> Job:
        if not isinstance(opening, Transcription):
            raise RequestError("model", only_transcribes(self._checkpoint))
        job = EncoderJob(port)
        job.spawn(self.transcribe(job, opening))
        return job

    def step(self) -> bool:
        with torch.no_grad():
            return self._transcriber.step()

    def counters(self) -> dict[str, int]:
        own = {"files_encoded": self._transcribed, "cache_hits": self._cache.hits, "cache_bytes": self._cache.bytes}
        return self._transcriber.counters() | own

    async def transcribe(self, job: EncoderJob, request: Transcription) -> None:
        options = self._options(request)
        [file] = await identified(self._pool, [request.audio])
        reply = _Reply(job, file, self._pool)
        reply.finish(await self.transcript(job, file, options, reply.notice), options)

    async def transcript(
        self, job: EncoderJob, file: Attachment, options: Options, listener: Listener | None = None
    ) -> Transcript:
        """One that is cached, or that another stream is making, comes whole with no word to `listener`."""
        return await self._cache.compute((file.digest, options), partial(self._run, job, file, options, listener))

    def _options(self, request: Transcription) -> Options:
        asked = request.parameters
        asked.refuse(("stop",), "Whisper writes all that it hears")
        languages = language_codes(request.language)
        known = self.vocabulary.languages or ["en"]
        if unknown := [code for code in languages if code not in known]:
            expected = f"a language's English name, or one of {', '.join(sorted(known))}"
            raise RequestError("language", f"expected {expected}, not {unknown[0][:40]!r}")
        return Options(
            languages=tuple(languages),
            task=asked.task,
            context=self.vocabulary.context(request.prompt),
            timestamps=asked.timestamps,
            vad_filter=asked.vad_filter,
            conditioned=asked.condition_on_previous_text,
            sampling=Sampling(asked.max_tokens, asked.min_tokens, asked.ignore_eos, asked.temperature or None),
            seed=(asked.seed or 0) if asked.temperature else 0,
        )

    async def _run(self, job: EncoderJob, file: Attachment, options: Options, listener: Listener | None) -> Transcript:
        """A window is read only when the one before it has its place in the queue, which bounds the memory."""
        transcriber = self._transcriber
        reader = WindowReader(await job.with_data(file), transcriber.window_samples, self._pool, options.vad_filter)
        detection = LanguageDetection(options.languages or self.vocabulary.default_languages)
        transcript = Transcript()

        async def hear(
            window: SpeechWindow, queued: Future[None], earlier: Future[None] | None, relay: TextRelay | None
        ) -> None:
            short = window.last and not earlier and not job.port.background
            own = options
            if options.conditioned and earlier:
                await wait(earlier)
                own = options._replace(context=self._context_after(transcript, options))
            with transcriber.reserve(short) as granted:
                await wait(granted)
                resolve(queued, None)
                pieces = await self._decode(window, own, detection, short, relay)
            heard = [await self._timed(piece, options) for piece in pieces]
            del pieces  # their affinities are large, and an earlier window may take long
            if earlier:
                await wait(earlier)
            for decoded, timed in heard:
                transcript.add(decoded, timed)
            if listener:
                listener(transcript, window)

        latest: Future[None] | None = None
        relay = TextRelay(self.vocabulary.context_tokens) if transcriber.revises(options) else None
        while window := await reader.next():
            if not window.is_silent:
                queued: Future[None] = Future()
                latest = job.spawn(hear(window, queued, latest, relay))
                relay = relay and relay.following()
                await wait(queued)
        if not reader.samples:
            raise RequestError(file.field, "the file holds no sound")
        if latest:
            await wait(latest)
        transcript.samples = reader.samples
        self._transcribed += 1
        return transcript

    def _context_after(self, transcript: Transcript, options: Options) -> tuple[int, ...]:
        latest = [passage.text for passage in transcript.passages[-CONTEXT_PASSAGES:]]
        return self.vocabulary.context(" ".join([self.vocabulary.text(options.context), *map(str.strip, latest)]))

    async def _decode(
        self,
        window: SpeechWindow,
        options: Options,
        detection: LanguageDetection,
        short: bool,
        relay: TextRelay | None = None,
        tries: int = TRIES,
    ) -> list[_Piece]:
        """A window with speech that got no words is heard again in pieces, which are kept if they say more."""
        decoded = await self._transcriber.transcribe(window, options, detection, short, relay)
        whole = [_Piece(window, decoded)]
        if tries == 1 or decoded.affinities is None or not self._transcriber.may_omit(window, options):
            return whole
        cuts = await wait(self._pool.call(cuts_around_omissions, window, decoded.affinities))
        if not cuts:
            return whole
        pieces = []
        for part in window.split(cuts):
            pieces += await self._decode(part, options, detection, short, relay and relay.for_piece(), tries - 1)
        return pieces if sum(len(piece.decoded.tokens) for piece in pieces) > len(decoded.tokens) else whole

    async def _timed(self, piece: _Piece, options: Options) -> tuple[Decoded, list[Segment]]:
        timed = []
        if options.timestamps and piece.decoded.text:
            timed = await wait(self._pool.call(segments, self.vocabulary, *piece, options.timestamps == "word"))
        return piece.decoded._replace(affinities=None), timed

    def _warm_up(self) -> None:
        """A tone is no speech, so it goes once through the filter and once past it."""
        wav = io.BytesIO()
        soundfile.write(wav, np.sin(np.arange(RATE) / 10), RATE, format="WAV")
        tone = Attachment("audio", wav.getvalue(), "audio")
        for vad_filter in (True, False):
            options = Options(timestamps="word", vad_filter=vad_filter, sampling=Sampling(2, 2))
            run_alone(self, partial(self._run, file=tone, options=options, listener=None))
        self._transcribed = 0


class _Reply:
    """What one request has been sent of its transcript."""

    def __init__(self, job: EncoderJob, file: Attachment, pool: DecodePool) -> None:
        self._job = job
        self._file = file
        self._pool = pool
        self._sent = 0
        self._seconds: Future[float] | None = None  # the length of a recording that has several windows

    def notice(self, transcript: Transcript, window: SpeechWindow) -> None:
        self._send(transcript)
        if window.last:
            return
        self._seconds = self._seconds or self._job.spawn(self._measure())
        if self._seconds.done():
            heard = int(window.frames[-1]) * FRAME / RATE
            self._job.port.reply(Progress(min(1.0, heard / self._seconds.result())))

    def finish(self, transcript: Transcript, options: Options) -> None:
        port = self._job.port
        self._send(transcript)
        if not transcript.passages:
            port.reply(Text(""))
        if self._seconds:
            port.reply(Progress(1.0))
        port.reply(RecordingInfo(transcript.language, transcript.samples / RATE))
        usage = transcript.samples * POSITIONS_PER_SECOND // RATE, transcript.tokens
        port.finish("length" if transcript.cut and options.sampling.max_tokens else "stop", usage)

    def _send(self, transcript: Transcript) -> None:
        for passage in transcript.passages[self._sent :]:
            self._job.port.reply(Text(passage.text))
            if passage.segments:
                self._job.port.reply(TimedText(passage.segments))
        self._sent = len(transcript.passages)

    async def _measure(self) -> float:
        """This also refuses a recording that is too long, well before its transcript would reach the limit."""
        return await wait(self._pool.run(_total_seconds(await self._job.with_data(self._file))))


def _total_seconds(file: Attachment) -> Slices[float]:
    total = 0.0
    for seconds in sound_seconds(file):
        total += seconds
        yield
    return total


def encoder(context: StageContext[Whisper]) -> WhisperWorker:
    return WhisperWorker(context.checkpoint, context.settings, DecodePool())


def encoder_need(family: Whisper, device: Device) -> MemoryNeed:
    return whisper_need(family.checkpoint, family.settings, device)
