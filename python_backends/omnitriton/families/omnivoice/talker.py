"""OmniVoice's talker stage. A stream's passages are made one after another, and many streams' share each step."""

import math

from msgspec.structs import replace

from omnitriton.engine.generation import stream_seed
from omnitriton.families.omnivoice.config import LONGEST_PASSAGE
from omnitriton.families.omnivoice.duration import estimate_frames
from omnitriton.families.omnivoice.prompt import Prompts
from omnitriton.families.omnivoice.runner import MOST_TOKENS, MaskedRunner, Passage
from omnitriton.protocol.messages import Array, Body, Frames, Open, Progress, Silence, Speech
from omnitriton.protocol.parameters import LARGEST, Parameters
from omnitriton.protocol.topology import FRAME_SECONDS
from omnitriton.stages.autoregressive import check_fits
from omnitriton.stages.playback import Playback
from omnitriton.stages.talker.passage_prompts import PassagePromptBuilder
from omnitriton.stages.talker.text_source import TextSource
from omnitriton.stages.talker.worker import frame_budget
from omnitriton.stages.worker import Job, Port, Worker
from omnitriton.text.segmenter import is_speakable, weight

GPU_STEP_TOKENS = 3072  # enough to keep a card busy. More would only keep the first passages waiting
CPU_STEP_TOKENS = 512
ORDER_TEMPERATURE = 5.0


class OmniVoiceTalker(Worker):
    """Owns the runner. The stage's engine thread runs it. A step serves those who will run dry first."""

    def __init__(self, runner: MaskedRunner, prompts: Prompts, frame_seconds: float) -> None:
        self.runner = runner
        self.jobs: dict[Passage, _OmniVoiceJob] = {}
        self.rate = FRAME_SECONDS / frame_seconds  # its frames in one of a request's
        self._prompts = prompts
        self._step_tokens = GPU_STEP_TOKENS if prompts.model.device.is_cuda else CPU_STEP_TOKENS
        self._steps = 0

    def open(self, port: Port, opening: Open) -> Job:
        if not isinstance(opening, Speech):
            raise self.refusal()
        _check_sampling(opening.parameters)
        job = _OmniVoiceJob(self, port, self._prompts.text_source(opening), opening.parameters)
        self._prompts.prepare(port, opening, job.set_prompt_builder)
        return job

    def step(self) -> bool:
        if not (batch := self._next_batch()):
            return False
        self.runner.step(batch)
        self._steps += 1
        for passage in batch:
            if passage.is_done:
                with (job := self.jobs[passage]).port.guard():
                    job.take(passage)
        return True

    def _next_batch(self) -> list[Passage]:
        batch: list[Passage] = []
        room = self._step_tokens
        free_slots = len(self.runner.free_slots)
        for passage in sorted(self.jobs, key=lambda passage: self.jobs[passage].playback.rank):
            is_new = passage.slot is None
            if is_new > free_slots:
                continue
            if batch and passage.tokens > room:
                break
            batch.append(passage)
            room -= passage.tokens
            free_slots -= is_new
        return batch

    def counters(self) -> dict[str, int]:
        running = sum(passage.slot is not None for passage in list(self.jobs))
        return {
            "running": running,
            "waiting": len(self.jobs) - running,
            "steps": self._steps,
        } | self._prompts.counters()


def _check_sampling(parameters: Parameters) -> None:
    filters = "top_k", "top_p", "repetition_penalty"
    parameters.talker.refuse(("temperature", *filters), "this model always takes its likeliest codes", "talker.")
    parameters.talker.refuse(("ignore_eos",), "this model has no stop to ignore: set min_tokens", "talker.")
    parameters.predictor.refuse(filters, "this model's predictor takes only a temperature", "predictor.")


class _OmniVoiceJob(Job):
    """Owns a stream's text, and the passage that is being made. The talker's engine thread runs it."""

    def __init__(self, worker: OmniVoiceTalker, port: Port, text_source: TextSource, parameters: Parameters) -> None:
        self.port = port
        self.playback = Playback(parameters.speed, port.background)
        self._worker = worker
        self._text_source = text_source
        self._parameters = parameters
        self._prompt_builder: PassagePromptBuilder | None = None
        self._passage: Passage | None = None
        self._text = ""  # of the next passage
        self._pause = 0.0  # seconds after the present one
        self._passages = 0
        self._tokens = 0
        self._frames = 0
        self._fewest = round((parameters.talker.min_tokens or 0) * worker.rate)
        self._most = round((parameters.talker.max_tokens or LARGEST) * worker.rate)

    def set_prompt_builder(self, prompt_builder: PassagePromptBuilder) -> None:
        """Lets it begin."""
        self._prompt_builder = prompt_builder
        self.port.forward(
            replace(prompt_builder.code2wav_request(self._parameters), trim_silence=self._parameters.trims)
        )
        self._advance()

    def feed(self, body: Body) -> None:
        self._text_source.feed(body)
        self._advance()

    def take(self, passage: Passage) -> None:
        assert self._prompt_builder
        codes = self._worker.runner.codes(passage)[: self._most - self._frames]
        self.release()
        self._prompt_builder.remember([], codes.tolist())
        self.port.forward(Frames(Array("int16", codes.shape, codes.tobytes())))
        self.playback.add_frames(len(codes) / self._worker.rate)
        self._frames += len(codes)
        self._passages += 1
        if self._frames == self._most:
            return self._end(cut=True)
        self._send_pause()
        if self._text_source.progress is not None:
            self.port.reply(Progress(self._text_source.progress))
        self._advance()

    def release(self) -> None:
        if self._passage:
            self._worker.runner.release(self._passage)
            del self._worker.jobs[self._passage]
            self._passage = None

    def _advance(self) -> None:
        while self._prompt_builder and not self._passage:
            if not (piece := self._text_source.next()):
                return self._end(cut=False) if self._text_source.exhausted else None
            self._text += piece.text
            self._tokens += len(piece.tokens)
            if piece.ends:
                self._pause = piece.pause
                self._begin(self._prompt_builder, self._text)
                self._text = ""

    def _begin(self, prompt_builder: PassagePromptBuilder, text: str) -> None:
        if not is_speakable(text):
            return self._send_pause()
        prompt = prompt_builder.open_passage(text).rows
        temperature = self._parameters.predictor.temperature
        seed = stream_seed(self._parameters.seed or 0, f"order {self._passages}")
        passage = Passage(
            prompt, self._length(prompt_builder, text), seed, ORDER_TEMPERATURE if temperature is None else temperature
        )
        check_fits("text_input", passage.tokens, MOST_TOKENS)
        self._passage = passage
        self._worker.jobs[passage] = self

    def _length(self, prompt_builder: PassagePromptBuilder, text: str) -> int:
        """A transcript with far too few words for its clip would ask for more frames than any speech takes."""
        example = prompt_builder.example
        frames = min(
            estimate_frames(text, example.text, len(example.codes)), int(frame_budget(weight(text)) * self._worker.rate)
        )
        owed = self._fewest - self._frames if self._text_source.exhausted else 0
        return min(max(frames, owed), LONGEST_PASSAGE)

    def _send_pause(self) -> None:
        if self._pause:
            self.port.forward(Silence(self._pause))
            self.playback.add(self._pause)

    def _end(self, cut: bool) -> None:
        self.port.finish("length" if cut else "stop", (self._tokens, math.ceil(self._frames / self._worker.rate)))
