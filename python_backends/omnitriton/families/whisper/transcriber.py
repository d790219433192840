"""Whisper on the engine: windows of all recordings are encoded in batches, and decoded in one continuous batch."""

import math
import zlib
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from omnitriton.engine.engine import Engine
from omnitriton.engine.generation import Generation, pack_sampling
from omnitriton.engine.multi_step import MultiStepEngine
from omnitriton.families.whisper.alignment import ROW_SECONDS
from omnitriton.families.whisper.model import WhisperEncoder, WhisperModel, Window, WindowEncoder
from omnitriton.families.whisper.omissions import SHORTEST_WINDOW
from omnitriton.families.whisper.revision import REVISIONS, Pass, TextRelay, surer_runs
from omnitriton.families.whisper.vocabulary import Vocabulary
from omnitriton.families.whisper.windows import SpeechWindow
from omnitriton.layers.spectrogram import FFT, HOP, centred
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.memory import GIB, MemoryNeed
from omnitriton.loading.models import open_weights, read_config
from omnitriton.loading.weights import MetaWeights
from omnitriton.ops.device import Device
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.parameters import Sampling
from omnitriton.protocol.settings import Settings
from omnitriton.stages.encoder.batching import BatchQueue
from omnitriton.stages.tasks import Budget, resolve, wait

GPU_SLOTS = 64  # windows at once
GPU_CACHE_BYTES = 4 * GIB  # for the keys and values of all slots
GPU_BATCH = 4  # windows in an encoder call
GPU_STEP = 512  # tokens in a step that reads contexts
CPU_SLOTS = 12
CPU_CACHE_BYTES = GIB
CPU_BATCH = 1
CPU_STEP = 128
ACTIVATIONS = GIB // 4  # of an encoder call
ENCODING_CALLS = 4  # in the encoder's longest turn
DECODING_STEPS = 40  # in the decoder's longest turn
SMALL_LAYERS = 12  # of whisper-small's encoder. Larger checkpoints are not revised, since their gain is not known
# Whisper's own checks:
NO_SPEECH = 0.6  # a window above this probability holds none,
UNSURE = -1.0  # if its tokens' mean log probability is also below this
REPETITIVE = 2.4  # how far zlib compresses a text that is caught in a loop
RETRY_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
FASTEST_SPEECH = 30  # characters a second. A repetitive text that could have been said in the time is believed


class Options(NamedTuple):
    """All that a transcript depends on besides its recording."""

    languages: tuple[str, ...] = ()  # that it may be in; by default, any
    task: str = "transcribe"
    context: tuple[int, ...] = ()
    timestamps: str | None = None
    vad_filter: bool = True
    conditioned: bool | None = None  # each window on the text before it, in turn. By default, in revisions
    sampling: Sampling = Sampling()
    seed: int = 0


class Decoded(NamedTuple):
    """One window. It has `affinities` if it has text that is to be timed or checked, and then `logprobs` too."""

    tokens: list[int]
    text: str
    cut: bool  # by a limit
    temperature: float
    language: str
    no_speech_prob: float
    logprobs: list[float] = []  # of the tokens, and then of their end
    affinities: np.ndarray | None = None  # likewise, to each row of the encoder's output

    @property
    def compression_ratio(self) -> float:
        data = self.text.encode()
        return len(data) / len(zlib.compress(data))


class LanguageDetection:
    """One recording's language. The first of its windows that holds speech decides."""

    def __init__(self, candidates: Sequence[str]) -> None:
        self.candidates = candidates
        self.language = candidates[0] if len(candidates) == 1 else None
        self.turn = Budget(1)


@dataclass
class _Slot:
    """Where an encoded window is."""

    number: int
    short: bool
    no_speech_prob: float | None = None  # with no context, once it is known


class _Sampled(NamedTuple):
    tokens: list[int]
    cut: bool
    states: Tensor  # on the device: of the prompt's rows, and of each row after them that was sampled from
    special: np.ndarray | None  # if asked for: the log probabilities of the special tokens after the start token


class _Heard(NamedTuple):
    decoded: Decoded
    states: Tensor  # of the rows that gave its tokens, and their end


@dataclass(eq=False, kw_only=True)
class _Decoding(Generation):
    short: bool
    prompt_rows: int
    start_row: int | None  # with which it asks for `_Sampled.special`
    ended: bool = False  # by its own end token
    tokens: list[int] = field(default_factory=list)
    result: Future[_Sampled] = field(default_factory=Future)


class Transcriber:
    """It owns Whisper's weights, its engine and the windows' slots. Only the engine thread may call it.

    A `short` recording is one window, which somebody may be waiting on. A quarter of the slots are kept for those.
    """

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        config = _read_config(checkpoint)
        self.vocabulary = Vocabulary(checkpoint, config)
        special = [self.vocabulary.no_speech, *self.vocabulary.languages.values()]
        self._special = range(min(special), max(special) + 1)
        self._trained = not checkpoint.dummy
        self._is_small = config.encoder_layers <= SMALL_LAYERS
        weights = open_weights(checkpoint, settings)
        slots = _slot_count(config, settings, weights.device)
        self.encoder = WhisperEncoder(weights / "model.encoder", config)
        self._model = WhisperModel(weights, config, self.vocabulary.generation, slots)
        batch = min(slots, GPU_BATCH if weights.device.is_cuda else CPU_BATCH)
        encode = WindowEncoder(self.encoder, self._model.decoder, batch)
        self._queue = BatchQueue(weights.device, batch, encode)
        own = replace(
            settings,
            max_model_len=config.max_target_positions,
            max_num_seqs=slots,
            max_num_batched_tokens=GPU_STEP if weights.device.is_cuda else CPU_STEP,
            max_cache_tokens=None,
            enable_prefix_caching=False,  # equal tokens have unequal keys after unequal sounds
        )
        engine_type = MultiStepEngine if self._model.steps > 1 else Engine
        self.engine = engine_type(self._model, own, config.max_target_positions, GPU_CACHE_BYTES)
        self._free = list(range(slots))
        self._slots = Budget(slots)
        self._long_slots = Budget(slots - slots // 4)
        self.window_samples = self.encoder.frames * HOP
        self._short_decodings = 0
        self._turn_ends = 0  # the decoder's, at this many steps
        self._earlier_calls = 0  # of the encoder, before its turn

    def reserve(self, short: bool) -> AbstractContextManager[Future[None]]:
        """A window's place in the queue for slots, which it holds while it is transcribed."""
        return (Budget(1) if short else self._long_slots).reserve(1)

    async def transcribe(
        self,
        window: SpeechWindow,
        options: Options,
        detection: LanguageDetection,
        short: bool,
        relay: TextRelay | None = None,
    ) -> Decoded:
        """With a `relay`, it is revised."""
        with self._slots.reserve(1) as granted:
            await wait(granted)
            slot = _Slot(self._free.pop(), short)
            try:
                await wait(self._queue.submit([Window(self._padded(window), slot.number)], background=not short))
                language = detection.language or await self._detect(slot, detection)
                draft = await self._draft(slot, window, options, language)
                heard = await self._revised(slot, draft, options, relay) if relay else draft
                return self._scored(*heard, slot, window, bool(options.timestamps) or self.may_omit(window, options))
            finally:
                self._free.append(slot.number)

    def may_omit(self, window: SpeechWindow, options: Options) -> bool:
        """Whether its text is worth checking against its speech. A translation's words do not follow the sound."""
        follows_speech = options.vad_filter and options.task == "transcribe"
        return follows_speech and window.seconds >= SHORTEST_WINDOW and self._is_checked(options.sampling)

    def revises(self, options: Options) -> bool:
        is_wanted = options.conditioned is None and self._is_small
        return is_wanted and not options.sampling.temperature and self._is_checked(options.sampling)

    def step(self) -> bool:
        """The encoder and the decoder take turns. For short recordings the turns are long, since a whole transcript
        takes about as long as encoding one window, and an encoder call after each of its steps would hold it up.
        """
        if self._short_decodings and self.engine.steps < self._turn_ends:
            return self._step_decoder()
        self._turn_ends = 0
        encoded = self._queue.step()
        if self._queue.has_foreground_work and self._queue.calls - self._earlier_calls < ENCODING_CALLS:
            return True
        self._earlier_calls = self._queue.calls
        self._turn_ends = self.engine.steps + DECODING_STEPS
        return self._step_decoder() or encoded

    def _step_decoder(self) -> bool:
        samples = self.engine.step()
        finished: dict[_Decoding, int] = {}  # with the rows that have states
        for decoding, (token,) in samples or ():
            assert isinstance(decoding, _Decoding)
            if decoding in finished or decoding.result.done():
                continue
            decoding.ended = token == self.vocabulary.end_of_text
            decoding.tokens += [token] * (not decoding.ended)
            if decoding.ended or len(decoding.tokens) == decoding.max_samples:
                finished[decoding] = decoding.prompt_rows + len(decoding.tokens) - (not decoding.ended)
        if finished:
            self._finish(finished)
        return samples is not None

    def _finish(self, rows: dict[_Decoding, int]) -> None:
        """All at once, since the device stands still while the host reads from it."""
        states = dict(zip(rows, self.engine.states(rows.items()).split([*rows.values()]), strict=True))
        starts = {each: states[each][each.start_row] for each in rows if each.start_row is not None}
        logprobs = self._model.first_logprobs(torch.stack([*starts.values()]), self._special) if starts else ()
        special = dict(zip(starts, logprobs, strict=True))
        for decoding in rows:
            self._stop(decoding)
            sampled = _Sampled(decoding.tokens, not decoding.ended, states[decoding], special.get(decoding))
            resolve(decoding.result, sampled)

    def _logprob(self, sampled: _Sampled, token: int) -> float:
        assert sampled.special is not None
        return float(sampled.special[token - self._special.start])

    def counters(self) -> dict[str, int]:
        return self.engine.counters() | {"encoder_calls": self._queue.calls}

    def _padded(self, window: SpeechWindow) -> np.ndarray:
        zeros = min(FFT, self.window_samples - len(window.samples))  # as good as the rest of the window's
        samples = np.pad(window.samples, (0, zeros))
        return centred(samples, min(self.encoder.frames, len(samples) // HOP + 1))

    async def _detect(self, slot: _Slot, detection: LanguageDetection) -> str:
        with detection.turn.reserve(1) as granted:
            await wait(granted)
            if detection.language:
                return detection.language
            sampled = await self._sample(slot, [self.vocabulary.start], Sampling(max_tokens=1), 0, start_row=0)
            slot.no_speech_prob = math.exp(self._logprob(sampled, self.vocabulary.no_speech))
            language = max(
                detection.candidates, key=lambda code: self._logprob(sampled, self.vocabulary.languages[code])
            )
            if slot.no_speech_prob <= NO_SPEECH:
                detection.language = language
            return language

    async def _draft(self, slot: _Slot, window: SpeechWindow, options: Options, language: str) -> _Heard:
        """A text that fails is tried again, warmer and with no context. If all do, the least repetitive is kept."""
        sampling = options.sampling
        first = sampling.temperature or 0.0
        checked = self._is_checked(sampling)
        task = self.vocabulary.prompt(language, options.task)
        attempts = [(first, options.context)] * bool(options.context) + [(first, ())]
        attempts += [(temperature, ()) for temperature in RETRY_TEMPERATURES if temperature > first]
        failed = []
        for temperature, context in attempts:
            own = replace(sampling, temperature=temperature)
            known = None if context else slot.no_speech_prob
            start_row = len(context) if known is None else None
            sampled = await self._sample(slot, [*context, *task], own, options.seed, start_row)
            no_speech = math.exp(self._logprob(sampled, self.vocabulary.no_speech)) if known is None else known
            text = self.vocabulary.text(sampled.tokens).rstrip()
            decoded = Decoded(sampled.tokens, text, sampled.cut, temperature, language, no_speech)
            states = sampled.states[len(context) + len(task) - 1 :]
            if not (checked and (_loops(decoded, window) or (decoded.cut and context))):
                return _Heard(decoded, states)
            failed.append(_Heard(decoded, states))
        return min(failed, key=lambda each: each.decoded.compression_ratio)

    async def _revised(self, slot: _Slot, heard: _Heard, options: Options, relay: TextRelay) -> _Heard:
        """A draft that was cut or tried again, or may be of noise, is left as it is and is no context for others."""
        draft = heard.decoded
        is_sound = bool(draft.text) and not (draft.cut or draft.temperature) and draft.no_speech_prob <= NO_SPEECH
        is_doubted = is_sound
        contexts = [options.context]
        for revision in range(REVISIONS):
            before = await relay.exchange(revision, heard.decoded.tokens if is_sound else [])
            context = self.vocabulary.continued(options.context, before)
            if not is_doubted or context in contexts:
                continue
            contexts.append(context)
            prompt = [*context, *self.vocabulary.prompt(draft.language, options.task)]
            sampled = await self._sample(slot, prompt, options.sampling, options.seed, None)
            is_doubted = not sampled.cut and sampled.tokens != heard.decoded.tokens
            if is_doubted:
                heard = self._merged(heard, sampled.tokens, sampled.states[len(prompt) - 1 :])
        return heard

    def _merged(self, heard: _Heard, revised_tokens: list[int], revised_states: Tensor) -> _Heard:
        both = heard.states, revised_states
        passes = [
            Pass(tokens, self._model.logprobs(states, [*tokens, self.vocabulary.end_of_text]))
            for tokens, states in zip((heard.decoded.tokens, revised_tokens), both, strict=True)
        ]
        runs = list(surer_runs(self.vocabulary, *passes))
        tokens = [token for which, run in runs for token in passes[which].tokens[run]]
        states = torch.cat([*(both[which][run] for which, run in runs), heard.states[-1:]])
        return _Heard(heard.decoded._replace(tokens=tokens, text=self.vocabulary.text(tokens).rstrip()), states)

    def _is_checked(self, sampling: Sampling) -> bool:
        return self._trained and not (sampling.max_tokens or sampling.min_tokens or sampling.ignore_eos)

    def _scored(self, decoded: Decoded, states: Tensor, slot: _Slot, window: SpeechWindow, timed: bool) -> Decoded:
        """From the states of the rows that gave the tokens. No speech gives no text."""
        doubted = decoded.no_speech_prob > NO_SPEECH
        if not (decoded.text and (timed or doubted)):
            return decoded
        sampled = [*decoded.tokens, self.vocabulary.end_of_text][: len(states)]
        logprobs = self._model.logprobs(states, sampled)
        if doubted and fmean(logprobs) < UNSURE:
            return decoded._replace(tokens=[], text="", cut=False)
        rows = max(1, int(window.seconds / ROW_SECONDS))
        affinities = self._model.affinities(states, slot.number, rows) if timed else None
        return decoded._replace(logprobs=logprobs, affinities=affinities)

    async def _sample(
        self, slot: _Slot, prompt: list[int], sampling: Sampling, seed: int, start_row: int | None
    ) -> _Sampled:
        generation = self.vocabulary.generation
        most = sampling.max_tokens or generation.get("max_new_tokens") or self.engine.context
        most = min(most, self.engine.context - len(prompt))
        fewest = most if sampling.ignore_eos else sampling.min_tokens or 0
        rows = [self._model.next_row(position, [token]) for position, token in enumerate(prompt)]
        decoding = _Decoding(
            rows,
            sampler_rows=pack_sampling(sampling, seed, str(sampling.temperature))[None],
            conditioning=rows.__len__,
            encoder_slot=slot.number,
            min_samples=max(fewest, bool(generation.get("begin_suppress_tokens"))),
            max_samples=most,
            short=slot.short,
            prompt_rows=len(prompt),
            start_row=start_row,
        )
        self.engine.add(decoding)
        self._short_decodings += slot.short
        try:
            return await wait(decoding.result)
        finally:
            if decoding.result.cancelled():
                self._stop(decoding)

    def _stop(self, decoding: _Decoding) -> None:
        self.engine.remove(decoding)
        self._short_decodings -= decoding.short


def _loops(decoded: Decoded, window: SpeechWindow) -> bool:
    too_long = decoded.cut or len(decoded.text) > FASTEST_SPEECH * window.seconds
    return too_long and decoded.compression_ratio > REPETITIVE


def _read_config(checkpoint: Checkpoint) -> Any:
    config = read_config(checkpoint)
    if config.model_type != "whisper" or config.activation_function != "gelu":
        raise SetupError(f"transcriber: {checkpoint.name} is not a Whisper checkpoint")
    return config


def _slot_bytes(config: Any, device: Device) -> int:
    positions = config.max_source_positions + config.max_target_positions
    return config.decoder_layers * 2 * positions * config.d_model * device.dtype.itemsize


def _slot_count(config: Any, settings: Settings, device: Device) -> int:
    most, cache_bytes = (GPU_SLOTS, GPU_CACHE_BYTES) if device.is_cuda else (CPU_SLOTS, CPU_CACHE_BYTES)
    return min(most, settings.sequences, max(2, cache_bytes // _slot_bytes(config, device)))


def whisper_need(checkpoint: Checkpoint, settings: Settings, device: Device) -> MemoryNeed:
    config = _read_config(checkpoint)
    weights = MetaWeights(device.dtype)
    WhisperEncoder(weights / "model.encoder", config)
    model = WhisperModel(weights, config, checkpoint.json("generation_config.json", required=False), 1)
    states = config.max_target_positions * model.state_width * device.dtype.itemsize
    slots = _slot_count(config, settings, device) * (_slot_bytes(config, device) + states)
    return MemoryNeed(weights.size + slots + ACTIVATIONS)
