"""A spoken reply to a chat: one generation, whose text goes to the front and whose patches go to code2wav."""

from typing import cast

import numpy as np

from omnitriton.engine.generation import Generation, Injection, pack_sampling
from omnitriton.families.mimo_audio.model import TalkerModel
from omnitriton.families.mimo_audio.prompt import Speaker
from omnitriton.families.mimo_audio.template import Template
from omnitriton.families.mimo_audio.windows import fills_a_window
from omnitriton.protocol.messages import Code2WavRequest, Frames, Prompt, Reason, Text
from omnitriton.protocol.parameters import LARGEST, Sampling
from omnitriton.protocol.topology import FRAME_SECONDS
from omnitriton.stages.arrays import to_tensor
from omnitriton.stages.autoregressive import AutoregressiveJob, check_fits
from omnitriton.stages.talker.passage_prompts import PassagePromptBuilder
from omnitriton.stages.talker.prompt import NO_TEXT, Codes
from omnitriton.stages.talker.worker import TalkerWorker, frame_budget
from omnitriton.stages.worker import Port
from omnitriton.text.detokenizer import Detokenizer
from omnitriton.text.segmenter import weight

SAMPLING = Sampling(temperature=0.6, top_p=0.95)  # the makers'
FILLER = "....."  # a token that the model writes in spoken replies, and that the makers' own programs leave out


class DialogueJob(AutoregressiveJob):
    """Owns the reply's generation, its detokenizer and its unsent patches. The talker's engine thread runs it.

    The speech lags behind the text. So when a caller's limit ends the text, the model is told so, and speaks on.
    """

    is_ahead = False

    def __init__(self, worker: TalkerWorker[TalkerModel], template: Template, port: Port, prompt: Prompt) -> None:
        super().__init__(worker, port)
        parameters = prompt.parameters
        self._worker = worker
        self._marks = worker.model.marks
        self._prompt = prompt
        self._vectors = [to_tensor(run.vectors) for run in prompt.media]
        self._detokenizer = Detokenizer(template.tokenizer.backend_tokenizer, parameters.stop_texts, False)
        self._rate = FRAME_SECONDS / worker.defaults.frame_seconds
        self._fewest_patches = round((parameters.talker.min_tokens or 0) * self._rate)
        self._most_patches = max(1, round((parameters.talker.max_tokens or LARGEST) * self._rate))
        self._filler = template.plain(FILLER)
        self._unsent: Codes = []
        self._prompt_rows = 0
        self._patches = 0
        self._tokens = 0
        self._letters = 0
        self._writing = True
        self._reason: Reason = "stop"
        if prompt.media:
            port.acknowledge()

    def begin(self, speaker: PassagePromptBuilder) -> None:
        prompt = self._prompt
        parameters = prompt.parameters
        tokens = list(prompt.tokens)
        for run, vectors in zip(prompt.media, self._vectors, strict=True):
            tokens[run.start : run.start + len(vectors)] = [-1 - run.mark] * len(vectors)
        voice = cast(Speaker, speaker).before_a_chat()
        rows = voice + self._worker.model.text_rows(tokens)
        check_fits(prompt.field, len(rows), self.engine.context)
        samplers = {
            "thinker": parameters.over(SAMPLING),
            "predictor": parameters.predictor.over(self._worker.defaults.predictor),
        }
        generation = Generation(
            rows,
            sampler_rows=np.stack([pack_sampling(each, parameters.seed or 0, name) for name, each in samplers.items()]),
            conditioning=lambda: NO_TEXT if self._writing else self._marks.end_of_text,
            history=[token for token in tokens if token >= 0],
            injections=[
                Injection(len(voice) + run.start, vectors)
                for run, vectors in zip(prompt.media, self._vectors, strict=True)
            ],
        )
        self._prompt_rows = len(rows)
        self._hold_open(generation)
        self.port.forward(Code2WavRequest(speed=parameters.speed, trim_silence=parameters.trims))
        self.start(generation)

    def take(self, generation: Generation, sample: list[int]) -> None:
        token = sample[0]
        if token in self._worker.stops:
            return self._end(self._reason)
        if token == self._marks.patch:
            self._speak(sample)
        elif self._writing:
            self._write(token)
        self._hold_open(generation)
        runaway = self._is_runaway(generation)
        self._worker.runaways += runaway
        if self._detokenizer.stopped and not self._letters and not self._patches:
            self._end("stop")
        elif runaway or self._patches == self._most_patches or generation.samples == generation.max_samples:
            self._end("length")

    def _hold_open(self, generation: Generation) -> None:
        """Bans the stop while the caller is owed more."""
        parameters = self._prompt.parameters
        owed = (self._writing and self._owes_text()) or self._patches < self._fewest_patches
        generation.min_samples = LARGEST if owed or parameters.talker.ignore_eos else 0

    def _owes_text(self) -> bool:
        parameters = self._prompt.parameters
        return bool(parameters.ignore_eos) or self._tokens < (parameters.min_tokens or 0)

    def _is_runaway(self, generation: Generation) -> bool:
        """Once its text has ended, other tokens count as patches do. A caller's `max_tokens` sets the limit."""
        if self._prompt.parameters.talker.max_tokens or self._patches < self._fewest_patches:
            return False
        return generation.samples - self._tokens >= frame_budget(max(self._letters, self._tokens)) * self._rate

    def _speak(self, sample: list[int]) -> None:
        self._unsent.append(sample)
        self._patches += 1
        size = self._worker.model.patch_frames
        if fills_a_window(size * self._patches, size * len(self._unsent)):
            self._flush()

    def _write(self, token: int) -> None:
        if token == self._marks.end_of_text and not self._owes_text():
            return self._end_text()
        self._tokens += 1
        if [token] != self._filler:
            self._send(self._detokenizer.push(token))
        if self._detokenizer.stopped:
            self._end_text()
        elif self._tokens == self._prompt.parameters.max_tokens:
            self._reason = "length"
            self._end_text()

    def _end_text(self) -> None:
        if self._writing:
            self._writing = False
            self._send(self._detokenizer.end()[0])

    def _send(self, text: Text) -> None:
        self._letters += weight(text.text)
        if text.text and "text" in (self._prompt.parameters.modalities or ["text"]):
            self.port.reply(Text(text.text))

    def _flush(self) -> None:
        if self._unsent:
            self.port.forward(Frames(self._worker.to_array(self._unsent)))
            self._unsent = []

    def _end(self, reason: Reason) -> None:
        self._end_text()
        self._flush()
        self.port.finish(reason, (self._prompt_rows, self._tokens))
