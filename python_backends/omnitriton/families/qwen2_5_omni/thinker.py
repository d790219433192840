"""Qwen2.5-Omni's thinker stage. Every token goes to the talker with its state, be it a reply's or a caller's."""

from collections import deque
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from omnitriton.engine.engine import Engine
from omnitriton.engine.generation import Generation, draw_settings
from omnitriton.engine.sequence import Row
from omnitriton.families.arrays import to_array
from omnitriton.families.chat_format import ChatFormat
from omnitriton.families.family import Family
from omnitriton.families.generating import GeneratingJob, check_fits
from omnitriton.families.script import WrittenScript
from omnitriton.families.thinker import ThinkerWorker, Thought, default_sampling
from omnitriton.messages import Array, Body, Close, Consumed, Open, Prompt, Speech, Text, Voicing
from omnitriton.parameters import Sampling
from omnitriton.worker import Job, Port

READ_ALOUD = (  # the talker was trained under this system prompt
    "<|im_start|>system\nYou are Qwen, a virtual human developed by the Qwen Team, Alibaba Group, capable of "
    "perceiving auditory and visual inputs, as well as generating text and speech.<|im_end|>\n"
    "<|im_start|>user\nRead this aloud.<|im_end|>\n<|im_start|>assistant\n"
)
AHEAD = 2  # passages that the talker may have in hand


class StateThinker(ThinkerWorker):
    def __init__(self, family: Family, engine: Engine, tokenizer: Any) -> None:
        super().__init__(engine, tokenizer, default_sampling(family.checkpoint, 8192))
        self._family, self._format = family, ChatFormat(tokenizer)

    def open(self, port: Port, opening: Open) -> Job:
        if not (isinstance(opening, Speech) and self.engine.model.state_width):
            return super().open(port, opening)
        self._family.check_speech(opening)
        voice = self._family.voices.resolve(opening.voice)
        prompt = Prompt(self._format.markup(READ_ALOUD), "text_input", opening.parameters, voice=voice)
        return _Reading(self, port, prompt, WrittenScript(opening, self._format))

    def think(self, port: Port, prompt: Prompt) -> Job:
        return _SpokenThought(self, port, prompt) if prompt.voice else super().think(port, prompt)


class _SpokenThought(Thought):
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
        self.port.forward(Voicing(replace(self._prompt, media=placed), to_array(generation.states)))

    def _speak(self, text: Text) -> None:
        self._texts.append(text)
        self._pass_on()

    def _pass_on(self) -> None:
        while self._texts and len(self._texts[0].tokens) <= len(self._states):
            text = self._texts.popleft()
            states = [self._states.popleft() for _ in text.tokens]
            self.port.forward(replace(text, states=to_array(torch.cat(states)) if states else None))


class _Reading(GeneratingJob):
    """The thinker reads each passage of a caller's text as if it were its own reply, and draws nothing."""

    def __init__(self, worker: ThinkerWorker, port: Port, prompt: Prompt, script: WrittenScript) -> None:
        super().__init__(worker, port)
        self._prompt, self._script = prompt, script
        self._reading: Text | None = Text("")  # what the engine is working on: at first, the prompt alone
        self._opened, self._ahead = False, 0
        self._append([])

    def feed(self, body: Body) -> None:
        if isinstance(body, Text):
            self._script.add(body)
        elif isinstance(body, Close):
            self._script.close()
        elif isinstance(body, Consumed):
            self._ahead -= 1
        self._advance()

    def take(self, generation: Generation, sample: list[int]) -> None:
        assert generation.states is not None and self._reading
        text, self._reading = self._reading, None
        if self._opened:
            self._send(replace(text, states=to_array(generation.states[-len(text.tokens) :])))
        else:
            self._opened = True
            self.port.forward(Voicing(self._prompt, to_array(generation.states), passages=True))
        self._advance()

    def _advance(self) -> None:
        while not self._reading and self._ahead < AHEAD and (text := self._next_text()):
            if text.tokens:
                self._reading = text
                self._append(text.tokens)
            else:
                self._send(text)

    def _next_text(self) -> Text | None:
        """All that has come of the passage."""
        words, tokens, ends = "", list[int](), False
        while not ends and (piece := self._script.next()):
            words, tokens, ends = words + piece.text, tokens + piece.tokens, piece.ends
        if not ends:
            return Text(words, tokens) if tokens else None
        return Text(words, tokens, None, "text" if self._script.exhausted else "passage", self._script.progress)

    def _append(self, tokens: list[int]) -> None:
        rows: list[Row] = self.generation.rows if self.generation else [(token,) for token in self._prompt.tokens]
        check_fits("text_input", len(rows) + len(tokens), self.engine.context)
        rows += [(token,) for token in tokens]
        if not self.generation:
            draws = draw_settings(Sampling(), 0, "")[None]
            self.start(Generation(rows, draws=draws, cue=lambda: None, wants_states=True), urgent=self._opened)

    def _send(self, text: Text) -> None:
        self.port.forward(text)
        if text.ends:
            self._ahead += 1
            self.release()
        if text.ends == "text":
            self.port.finish()
