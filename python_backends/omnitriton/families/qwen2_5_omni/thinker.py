"""Qwen2.5-Omni's thinker stage. Every token goes to the talker with its state, be it a reply's or a caller's."""

from collections import deque
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from omnitriton.engine.engine import Engine
from omnitriton.engine.generation import Generation, pack_sampling
from omnitriton.engine.sequence import Row
from omnitriton.families.base import Family
from omnitriton.families.qwen2_5_omni import SYSTEM_PROMPT
from omnitriton.protocol.messages import Array, Body, Consumed, Open, Prompt, Speech, TalkerRequest, Text
from omnitriton.protocol.parameters import Sampling
from omnitriton.stages.arrays import to_array
from omnitriton.stages.autoregressive import AutoregressiveJob, check_fits
from omnitriton.stages.talker.text_source import SegmentedText
from omnitriton.stages.thinker.worker import ThinkerJob, ThinkerWorker, default_sampling
from omnitriton.stages.worker import Job, Port
from omnitriton.text.chat_template import ChatTemplate
from omnitriton.text.front_end import TextRules

READ_ALOUD = (
    f"<|im_start|>system\n{SYSTEM_PROMPT}<|im_end|>\n"
    "<|im_start|>user\nRead this aloud.<|im_end|>\n<|im_start|>assistant\n"
)
AHEAD = 2  # passages that the talker may have waiting


class StateThinker(ThinkerWorker):
    def __init__(self, family: Family, engine: Engine, tokenizer: Any) -> None:
        super().__init__(engine, tokenizer, default_sampling(family.checkpoint, 8192))
        self._family = family
        self._format = ChatTemplate(tokenizer)
        self._rules = TextRules(family.settings.pronunciations, reads_numbers=True)

    def open(self, port: Port, opening: Open) -> Job:
        if not (isinstance(opening, Speech) and self.engine.model.state_width):
            return super().open(port, opening)
        self._family.check_speech(opening)
        voice = self._family.voices.resolve(opening.voice)
        prompt = Prompt(self._format.markup(READ_ALOUD), "text_input", opening.parameters, voice=voice)
        return _ReadAloudJob(self, port, prompt, SegmentedText(opening, self._format, self._rules))

    def new_job(self, port: Port, prompt: Prompt) -> Job:
        return _SpokenReplyJob(self, port, prompt) if prompt.voice else super().new_job(port, prompt)


class _SpokenReplyJob(ThinkerJob):
    """A token's state comes with the next sample, so the talker gets each token one step after the caller."""

    wants_states = True

    def __init__(self, worker: ThinkerWorker, port: Port, prompt: Prompt) -> None:
        self._texts: deque[Text] = deque()
        self._states: deque[Tensor] = deque()
        super().__init__(worker, port, prompt)

    def take(self, generation: Generation, sample: list[int]) -> None:
        assert generation.states is not None
        if generation.samples > 1:
            self._states.append(generation.states)
            self._pass_on()
        if generation.samples == generation.max_samples:
            self._end("length", generation.samples - 1)
        else:
            super().take(generation, sample)

    def _open_talker(self, generation: Generation) -> None:
        assert generation.states is not None
        placed = [replace(run, vectors=Array("float32", (0,), b"")) for run in self._prompt.media]
        self.port.forward(TalkerRequest(replace(self._prompt, media=placed), to_array(generation.states)))

    def _speak(self, text: Text) -> None:
        self._texts.append(text)
        self._pass_on()

    def _pass_on(self) -> None:
        while self._texts and len(self._texts[0].tokens) <= len(self._states):
            text = self._texts.popleft()
            states = [self._states.popleft() for _ in text.tokens]
            self.port.forward(replace(text, states=to_array(torch.cat(states)) if states else None))


class _ReadAloudJob(AutoregressiveJob):
    """Owns one speech stream's text, and the generation that prefills it. The engine thread runs it.

    The thinker reads each passage of a caller's text as if it were its own reply, and samples nothing.
    """

    def __init__(self, worker: ThinkerWorker, port: Port, prompt: Prompt, text_source: SegmentedText) -> None:
        super().__init__(worker, port)
        self._prompt = prompt
        self._text_source = text_source
        self._prefilling: Text | None = Text("")  # what the engine is working on: at first, the prompt alone
        self._opened = False
        self._unconsumed = 0
        self._append([])

    def feed(self, body: Body) -> None:
        self._text_source.feed(body)
        if isinstance(body, Consumed):
            self._unconsumed -= 1
        self._advance()

    def take(self, generation: Generation, sample: list[int]) -> None:
        assert generation.states is not None and self._prefilling
        text = self._prefilling
        self._prefilling = None
        if self._opened:
            self._send(replace(text, states=to_array(generation.states[-len(text.tokens) :])))
        else:
            self._opened = True
            self.port.forward(TalkerRequest(self._prompt, to_array(generation.states), passages=True))
        self._advance()

    def _advance(self) -> None:
        while not self._prefilling and self._unconsumed < AHEAD and (text := self._next_text()):
            if text.tokens:
                self._prefilling = text
                self._append(text.tokens)
            else:
                self._send(text)

    def _next_text(self) -> Text | None:
        """All that has come of the passage."""
        words = ""
        tokens: list[int] = []
        source = self._text_source
        while piece := source.next():
            words += piece.text
            tokens += piece.tokens
            if piece.ends:
                return Text(
                    words, tokens, None, "text" if source.exhausted else "passage", source.progress, piece.pause
                )
        return Text(words, tokens) if tokens else None

    def _append(self, tokens: list[int]) -> None:
        rows: list[Row] = self.generation.rows if self.generation else [(token,) for token in self._prompt.tokens]
        check_fits("text_input", len(rows) + len(tokens), self.engine.context)
        rows += [(token,) for token in tokens]
        if not self.generation:
            sampler_rows = pack_sampling(Sampling(), 0, "")[None]
            self.start(
                Generation(rows, sampler_rows=sampler_rows, conditioning=lambda: None, wants_states=True),
                urgent=self._opened,
            )

    def _send(self, text: Text) -> None:
        self.port.forward(text)
        if text.ends:
            self._unconsumed += 1
            self.release()
        if text.ends == "text":
            self.port.finish()
