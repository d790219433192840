"""CosyVoice3's talker stage. A passage is all in the prompt; live text takes turns with the codes."""

from collections import deque
from functools import partial
from typing import NamedTuple

import torch

from omnitriton.engine.engine import Engine
from omnitriton.engine.generation import Generation
from omnitriton.families.cosyvoice3 import CosyVoice3
from omnitriton.families.cosyvoice3.files import END_OF_PROMPT, own_tokens
from omnitriton.families.cosyvoice3.model import TalkerModel
from omnitriton.families.cosyvoice3.reference_audio import Reference, ReferenceEncoder
from omnitriton.protocol.messages import Code2WavRequest, Open, Speech
from omnitriton.protocol.parameters import LARGEST, Parameters, Sampling
from omnitriton.stages.arrays import to_array
from omnitriton.stages.autoregressive import check_fits
from omnitriton.stages.talker.flow_job import FlowTalkerJob
from omnitriton.stages.talker.prompt import NO_TEXT, PromptBuilder, TalkerPrompt
from omnitriton.stages.talker.reference_audio import ReferenceAudio
from omnitriton.stages.talker.speaker import named_voice, read_embedding
from omnitriton.stages.talker.text_source import SegmentedText
from omnitriton.stages.talker.worker import TalkerDefaults, TalkerWorker
from omnitriton.stages.worker import Job, Port
from omnitriton.text.chat_template import ChatTemplate
from omnitriton.text.front_end import TextRules

SYSTEM = "You are a helpful assistant."
FEWEST_CODES = 2  # for each token of a passage that is not live


class Turns(NamedTuple):
    """With live text, this many tokens come before each run of this many codes."""

    tokens: int
    codes: int


class CosyTalker(TalkerWorker[TalkerModel]):
    """Owns the talker's engine and the reference clips' threads. The engine thread runs all but `_clone`."""

    def __init__(self, family: CosyVoice3, engine: Engine, model: TalkerModel, text: ChatTemplate) -> None:
        config = family.config.llm.sampling
        sampling = Sampling(temperature=1.0, top_k=config.top_k, top_p=config.top_p)
        super().__init__(
            engine,
            model,
            TalkerDefaults(sampling, Sampling(), model.end_of_text, NO_TEXT, family.capabilities.frame_seconds),
        )
        self._family = family
        self._format = text
        self._rules = TextRules(family.settings.pronunciations, reads_numbers=False, marks=own_tokens())
        self._turns = Turns(*family.config.llm.mix_ratio)
        self._clips = ReferenceAudio(
            ReferenceEncoder(family.checkpoint, family.config), family.voices.store, model.device
        )

    def open(self, port: Port, opening: Open) -> Job:
        if not isinstance(opening, Speech):
            raise self.refusal()
        self._family.check_speech(opening)
        voice, from_clip = named_voice(opening, self._family.voices)
        # An example's codes need their turns of text before the talker can start, or else the passage's end.
        text_source = SegmentedText(opening, self._format, self._rules, low_latency=from_clip)
        kind = _LiveJob if opening.live else _PassageJob
        job = kind(self, port, text_source, opening.parameters, "text_input")
        if from_clip:
            self._clips.submit(port, opening, voice, partial(self._clone, job, opening))
        else:
            flow = self._family.config.flow
            given = opening.speaker_embedding
            embedding = read_embedding(given, flow.spk_embed_dim) if given else torch.zeros(flow.spk_embed_dim)
            job.set_prompt_builder(self._prompt_builder(opening, Reference(embedding, [], torch.empty(0)), ""))
        return job

    def counters(self) -> dict[str, int]:
        return super().counters() | {"clips_encoded": self._clips.encoded}

    def _clone(self, job: FlowTalkerJob, speech: Speech, reference: Reference, transcript: str) -> None:
        """On a side thread of `ReferenceAudio`."""
        prompt_builder = self._prompt_builder(speech, reference, transcript)
        job.port.defer(partial(job.set_prompt_builder, prompt_builder))

    def _prompt_builder(self, speech: Speech, reference: Reference, transcript: str) -> "_CosyPromptBuilder":
        """The makers' examples write the system prompt and its marker into both inputs, so either may have them."""
        asked = (speech.instructions or "").strip().removeprefix(SYSTEM).removesuffix(END_OF_PROMPT).strip()
        header = self._tokens("instructions", f"{SYSTEM} {asked}".strip()) + self._format.markup(END_OF_PROMPT)
        ref_tokens = [] if asked else self._tokens("ref_text", transcript.removeprefix(SYSTEM + END_OF_PROMPT))
        codes = [self.model.codes_at + code for code in reference.codes] if ref_tokens else []
        return _CosyPromptBuilder(
            [self.model.start, *header], ref_tokens, codes, reference, self._turns if speech.live else None
        )

    def _tokens(self, field: str, text: str) -> list[int]:
        tokens = self._format.plain(text[:100_000])
        check_fits(field, len(tokens), self.engine.context // 4)
        return tokens


class _CosyPromptBuilder(PromptBuilder):
    """Owns one stream's prompt header and reference. A side thread may make it, and the engine thread uses it.

    `ref_tokens` and `codes` are an example for the talker to carry on from. Instructions take an example's place.
    """

    def __init__(
        self, header: list[int], ref_tokens: list[int], codes: list[int], reference: Reference, turns: Turns | None
    ) -> None:
        self._header = header
        self._ref_tokens = ref_tokens
        self._codes = codes
        self._reference = reference
        self.turns = turns
        self.priming = [[code] for code in reference.codes]
        self.first_run: int | None = None  # codes until text has its next turn, if the latest opening left any

    def code2wav_request(self, parameters: Parameters) -> Code2WavRequest:
        embedding, codes, mel = self._reference
        return Code2WavRequest(
            speed=parameters.speed,
            unplayed=len(codes),
            speaker=to_array(embedding),
            mel=to_array(mel) if codes else None,
        )

    def build(self, text: deque[int], ended: bool) -> TalkerPrompt | None:
        ids = list(self._header)
        unread = [*self._ref_tokens, *text]
        codes = self._codes
        self.first_run = None
        while self.turns and self.first_run is None and len(unread) - ended >= self.turns.tokens:
            tokens, run = self.turns
            ids += unread[:tokens] + codes[:run]
            self.first_run = run - len(codes) if len(codes) < run else None
            unread = unread[tokens:]
            codes = codes[run:]
        if self.first_run is None:
            if not ended:
                return None
            ids += unread + codes
            unread = []
        text.clear()
        text.extend(unread)
        return TalkerPrompt([(each,) for each in ids])


class _PassageJob(FlowTalkerJob):
    def start(self, generation: Generation, urgent: bool = False) -> None:
        generation.min_samples = max(generation.min_samples, FEWEST_CODES * len(self._passage.tokens))
        super().start(generation, urgent)


class _LiveJob(FlowTalkerJob):
    """It may stop only after the text's last turn."""

    def start(self, generation: Generation, urgent: bool = False) -> None:
        assert isinstance(self._prompt_builder, _CosyPromptBuilder) and self._prompt_builder.turns
        self._turns = self._prompt_builder.turns
        self._next_turn = self._prompt_builder.first_run
        self._min_samples = generation.min_samples
        if self._next_turn:
            room = self.engine.context - len(generation.rows) - self._turns.tokens - 1
            check_fits("text_input", self.engine.context - room + 2, self.engine.context)
            generation.max_samples = min(generation.max_samples, room * self._turns.codes // sum(self._turns))
            generation.min_samples = LARGEST
        super().start(generation, urgent)

    def _is_chunk(self, generation: Generation) -> bool:
        return generation.samples == self._next_turn or super()._is_chunk(generation)

    def _next_token(self) -> int | None:
        generation = self.generation
        unread = self._passage.unread
        ended = self._passage.ended
        if not generation or generation.samples_launched != self._next_turn:
            return NO_TEXT
        if generation.in_flight is not None or not (ended or len(unread) >= self._turns.tokens):
            return None
        last = ended and len(unread) <= self._turns.tokens
        *tokens, conditioning = (unread.popleft() for _ in range(min(len(unread), self._turns.tokens)))
        code = self.engine.model.next_row(NO_TEXT, generation.latest)
        generation.rows += [code] * (1 + last) + [(token,) for token in tokens]  # twice at the end, as the makers do
        self._next_turn = None if last else generation.samples_launched + self._turns.codes
        generation.min_samples = self._min_samples if last else LARGEST
        return conditioning
