"""CosyVoice3's talker stage. A passage is all in the prompt; live text takes turns with the codes."""

from collections import deque
from functools import partial
from typing import NamedTuple

import torch

from omnitriton.engine.engine import Engine
from omnitriton.engine.generation import Generation
from omnitriton.families.arrays import to_array
from omnitriton.families.chat_format import ChatFormat
from omnitriton.families.clips import ClipLane, named_voice, read_embedding
from omnitriton.families.cosyvoice3 import CosyVoice3
from omnitriton.families.cosyvoice3.cloning import Cloner, Reference
from omnitriton.families.cosyvoice3.files import END_OF_PROMPT
from omnitriton.families.cosyvoice3.model import NO_TEXT, TalkerModel
from omnitriton.families.flow_talker import FlowUtterance
from omnitriton.families.generating import check_fits
from omnitriton.families.script import WrittenScript
from omnitriton.families.talker import Casting, Manner, Opening, TalkerWorker
from omnitriton.messages import Decoding, Open, Speech
from omnitriton.parameters import LARGEST, Parameters, Sampling
from omnitriton.worker import Job, Port

SYSTEM = "You are a helpful assistant."
CODES_PER_FRAME = 2
FEWEST_CODES = 2  # for each token of a passage that is not live


class Turns(NamedTuple):
    """With live text, this many tokens come before each run of this many codes."""

    tokens: int
    codes: int


class CosyTalker(TalkerWorker[TalkerModel]):
    def __init__(self, family: CosyVoice3, engine: Engine, model: TalkerModel, text: ChatFormat) -> None:
        draws = family.config.llm.sampling
        sampling = Sampling(temperature=1.0, top_k=draws.top_k, top_p=draws.top_p)
        super().__init__(engine, model, Manner(sampling, Sampling(), model.end_of_text, NO_TEXT, 0, CODES_PER_FRAME))
        self._family, self._format, self._turns = family, text, Turns(*family.config.llm.mix_ratio)
        self._clips = ClipLane(Cloner(family.checkpoint, family.config), family.voices.store, model.device)

    def open(self, port: Port, opening: Open) -> Job:
        if not isinstance(opening, Speech):
            raise self.refusal()
        self._family.check_speech(opening)
        voice, from_clip = named_voice(opening, self._family.voices)
        # An example's codes need their turns of text before the talker can start, or else the passage's end.
        script, kind = WrittenScript(opening, self._format, brisk=from_clip), _Live if opening.live else _Whole
        utterance = kind(self, port, script, opening.parameters, "text_input")
        if from_clip:
            self._clips.cast(utterance, opening, voice, partial(self._casting, opening))
        else:
            flow, given = self._family.config.flow, opening.speaker_embedding
            embedding = read_embedding(given, flow.spk_embed_dim) if given else torch.zeros(flow.spk_embed_dim)
            utterance.cast(self._casting(opening, Reference(embedding, [], torch.empty(0)), ""))
        return utterance

    def counters(self) -> dict[str, int]:
        return super().counters() | {"clips_encoded": self._clips.encoded}

    def _casting(self, speech: Speech, reference: Reference, transcript: str) -> "_Role":
        """The makers' examples write the system prompt and its marker into both inputs, so either may have them."""
        asked = (speech.instructions or "").strip().removeprefix(SYSTEM).removesuffix(END_OF_PROMPT).strip()
        header = self._tokens("instructions", f"{SYSTEM} {asked}".strip()) + self._format.markup(END_OF_PROMPT)
        said = [] if asked else self._tokens("ref_text", transcript.removeprefix(SYSTEM + END_OF_PROMPT))
        codes = [self.model.codes_at + code for code in reference.codes] if said else []
        return _Role([self.model.start, *header], said, codes, reference, self._turns if speech.live else None)

    def _tokens(self, field: str, text: str) -> list[int]:
        check_fits(field, len(tokens := self._format.plain(text[:100_000])), self.engine.context // 4)
        return tokens


class _Role(Casting):
    """`said` and `codes` are an example for the talker to carry on from. Instructions take an example's place."""

    def __init__(
        self, header: list[int], said: list[int], codes: list[int], reference: Reference, turns: Turns | None
    ) -> None:
        self._header, self._said, self._codes, self._reference, self.turns = header, said, codes, reference, turns
        self.priming = [[code] for code in reference.codes]
        self.first_run: int | None = None  # codes until text has its next turn, if the latest opening left any

    def decoding(self, parameters: Parameters) -> Decoding:
        embedding, codes, mel = self._reference
        return Decoding(
            speed=parameters.speed,
            unplayed=len(codes),
            speaker=to_array(embedding),
            mel=to_array(mel) if codes else None,
        )

    def opening(self, text: deque[int], ended: bool) -> Opening | None:
        ids, unread, codes, self.first_run = list(self._header), [*self._said, *text], self._codes, None
        while self.turns and self.first_run is None and len(unread) - ended >= self.turns.tokens:
            tokens, run = self.turns
            ids += unread[:tokens] + codes[:run]
            self.first_run = run - len(codes) if len(codes) < run else None
            unread, codes = unread[tokens:], codes[run:]
        if self.first_run is None:
            if not ended:
                return None
            ids, unread = ids + unread + codes, []
        text.clear()
        text.extend(unread)
        return Opening([(each,) for each in ids])


class _Whole(FlowUtterance):
    def start(self, generation: Generation, urgent: bool = False) -> None:
        generation.min_samples = max(generation.min_samples, FEWEST_CODES * len(self._passage.tokens))
        super().start(generation, urgent)


class _Live(FlowUtterance):
    """It may stop only after the text's last turn."""

    def start(self, generation: Generation, urgent: bool = False) -> None:
        assert isinstance(self._casting, _Role) and self._casting.turns
        self._turns, self._next_turn, self._owed = self._casting.turns, self._casting.first_run, generation.min_samples
        if self._next_turn:
            room = self.engine.context - len(generation.rows) - self._turns.tokens - 1
            check_fits("text_input", self.engine.context - room + 2, self.engine.context)
            generation.max_samples = min(generation.max_samples, room * self._turns.codes // sum(self._turns))
            generation.min_samples = LARGEST
        super().start(generation, urgent)

    def _is_chunk(self, generation: Generation) -> bool:
        return generation.samples == self._next_turn or super()._is_chunk(generation)

    def _next_token(self) -> int | None:
        generation, unread, ended = self.generation, self._passage.unread, self._passage.ended
        if not generation or generation.asked != self._next_turn:
            return NO_TEXT
        if generation.in_flight is not None or not (ended or len(unread) >= self._turns.tokens):
            return None
        last = ended and len(unread) <= self._turns.tokens
        *tokens, cue = (unread.popleft() for _ in range(min(len(unread), self._turns.tokens)))
        code = self.engine.model.next_row(NO_TEXT, generation.latest)
        generation.rows += [code] * (1 + last) + [(token,) for token in tokens]  # twice at the end, as the makers do
        self._next_turn = None if last else generation.asked + self._turns.codes
        generation.min_samples = self._owed if last else LARGEST
        return cue
